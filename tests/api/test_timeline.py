"""Timelines, against the trace event format's specification and against their results."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

import itercast
from random_cases import random_case

# The keys that the specification asks of each phase, beside `ph`, `name`, `pid` and `tid`.
REQUIRED = {
    "X": {"ts", "dur", "cat"},
    "M": {"args"},
    "C": {"ts", "args"},
    "s": {"ts", "id", "cat"},
    "f": {"ts", "id", "cat", "bp"},
}


class Timeline:
    def __init__(self, path, **case):
        self.result = itercast.simulate(**case, timeline=path)
        self.events = json.loads(path.read_text())["traceEvents"]
        self.tracks = defaultdict(list)
        for each in self.of("X"):
            self.tracks[each["pid"], each["tid"]].append(each)
        self.names = names = {
            (e["pid"], e["tid"]): e["args"].get("name")
            for e in self.of("M")
            if "_name" in e["name"]
        }
        (self.pace,) = (pid for (pid, _), name in names.items() if "sets the pace" in name)
        self.named = {
            names[key]: spans for key, spans in self.tracks.items() if key[0] == self.pace
        }

    def of(self, phase):
        return [each for each in self.events if each["ph"] == phase]

    def times_ms(self, track):
        return [(span["ts"] / 1e3, (span["ts"] + span["dur"]) / 1e3) for span in self.named[track]]

    def enclosing(self, event):
        spans = self.tracks[event["pid"], event["tid"]]
        return next(s for s in spans if s["ts"] <= event["ts"] <= s["ts"] + s["dur"])

    def check_format(self):
        assert all({"name", "pid", "tid"} | REQUIRED[e["ph"]] <= e.keys() for e in self.events)
        for spans in self.tracks.values():
            assert all(span["ts"] >= 0 <= span["dur"] for span in spans)
            assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-4 for a, b in pairwise(spans))
        starts, ends = ({each["id"]: each for each in self.of(phase)} for phase in "sf")
        assert starts.keys() == ends.keys()
        assert len(starts) == len(self.of("s"))
        for number, start in starts.items():
            assert start["ts"] < ends[number]["ts"]
            kinds = [self.enclosing(each)["cat"] for each in (start, ends[number])]
            assert kinds == ["compute", "stream"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "timeline.json"


def test_the_worked_example(example, path):
    timeline = Timeline(path, **example, fusion="wfbp")
    timeline.check_format()
    assert [span["name"] for span in timeline.named["compute"]] == list("abcddcba")
    assert timeline.times_ms("compute")[-1] == (7.5, 11.5)
    assert timeline.times_ms("dp stream 0") == [(5, 10), (10, 14), (14, 18), (18, 21)]
    assert timeline.times_ms("net") == [(7, 10), (12, 14), (16, 18), (20, 21)]
    arrows = zip(timeline.of("s"), timeline.of("f"), strict=True)
    assert [[timeline.enclosing(end)["name"] for end in ends] for ends in arrows] == [
        [name, name] for name in "dcba"
    ]
    steps = pairwise((each["ts"], each["args"]["%"]) for each in timeline.of("C"))
    busy_us = sum((end - start) * percent / 100 for (start, percent), (end, _) in steps)
    assert busy_us == pytest.approx(8000, rel=1e-3)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("most_spans", [None, 40])
def test_spans_add_up_to_the_result(seed, path, most_spans, monkeypatch):
    if most_spans:
        monkeypatch.setattr("itercast.report.chrome.MOST_SPANS", most_spans)
    case = random_case(seed)
    case["fusion"] = case["fusion"].replace("auto", "asc-wfbp")
    timeline = Timeline(path, **case)
    timeline.check_format()
    result, spans = timeline.result, timeline.of("X")
    end_us = max(span["ts"] + span["dur"] for span in spans)
    assert end_us <= result.iteration_s * 1e6 + 0.002
    if result.plan.launch.overlaps_forward:
        return
    for use in result.dimensions:
        sent_bytes = defaultdict(int)
        for span in (span for span in spans if span["cat"] == "dimension"):
            if timeline.names[span["pid"], span["tid"]].split()[0] == use.name:
                sent_bytes[span["pid"]] += span["args"].get("bytes", 0)
        assert max(sent_bytes.values(), default=0) == pytest.approx(use.bytes, abs=len(spans))
    assert end_us == pytest.approx(result.iteration_s * 1e6, abs=0.002)
    lanes_us = [
        sum(s["dur"] for s in t) for t in timeline.named.values() if t[0]["cat"] == "compute"
    ]
    assert max(lanes_us, default=0) - 0.1 <= result.compute_s * 1e6 <= sum(lanes_us) + 0.1


def test_a_large_run_is_bounded_and_says_so(example, path, monkeypatch):
    monkeypatch.setattr("itercast.report.chrome.MOST_SPANS", 300)
    monkeypatch.setattr("itercast.report.chrome.MOST_RANKS", 3)
    made = itercast.export(example["trace"], micro_batches=500)
    timeline = Timeline(path, trace=made, system=example["system"], ranks=8, fold=False)
    assert len(timeline.of("X")) <= 300
    assert [
        "of 8 rank classes" in each or "merges" in each for each in timeline.result.warnings
    ] == [True] * 2
    assert sum(span["dur"] for span in timeline.named["compute"]) == pytest.approx(500 * 11_500)


def test_no_output_replaces_an_input_or_another_output(example, path):
    with pytest.raises(itercast.ConfigError, match="overwrite an input"):
        itercast.simulate(**example, timeline=example["trace"])
    with pytest.raises(itercast.ConfigError, match="the same file"):
        itercast.simulate(**example, timeline=path, report=path)
