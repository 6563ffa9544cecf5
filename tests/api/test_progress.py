"""Progress lines and Ctrl-C. The work waits for a line or sends the signal, so nothing is timed."""

import io
import re
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import redirect_stderr, suppress

import pytest

import itercast
from itercast.cli import output
from itercast_simulator.simulate import Replay
from small_traces import EXAMPLE_SYSTEM, EXAMPLE_TABLE

EXAMPLE = ("layers.csv", "--system", "pair.yaml")
PATIENCE_S = 60


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "layers.csv").write_text(EXAMPLE_TABLE)
    (tmp_path / "pair.yaml").write_text(EXAMPLE_SYSTEM)


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.grown = threading.Condition()

    def flush(self):
        with self.grown:
            self.grown.notify_all()

    def wait_for(self, text):
        with self.grown:
            assert self.grown.wait_for(lambda: text in self.getvalue(), PATIENCE_S)


@pytest.fixture
def log(cli, monkeypatch):
    """It follows `cli`, which keeps commands quiet."""
    monkeypatch.setattr(output, "_QUIET_S", 0)
    monkeypatch.setattr(output, "_LOG_EVERY_S", 0.001)
    return Log()


def delay_replays(monkeypatch, delay):
    run = Replay.run

    def delayed(*arguments):
        delay()
        return run(*arguments)

    monkeypatch.setattr(Replay, "run", delayed)


def test_work_that_ends_in_the_quiet_time_says_nothing(cli, monkeypatch):
    threads = threading.active_count()
    outcome = cli("simulate", *EXAMPLE)
    assert (outcome.status, outcome.err, threading.active_count()) == (0, "", threads)


def test_long_work_says_what_it_does_beside_its_answer(cli, log, monkeypatch):
    delay_replays(monkeypatch, lambda: log.wait_for("\n"))
    with redirect_stderr(log):
        assert cli("simulate", *EXAMPLE, "--json").json["iteration_s"] > 0
    assert re.fullmatch(r"(Simulating layers\.csv \(\d+ s\)\n)+", log.getvalue())


def test_compare_counts_its_policies(cli, log, monkeypatch):
    done = iter(range(2))
    delay_replays(monkeypatch, lambda: log.wait_for(f"Comparing policies: {next(done)} of 2 ("))
    with redirect_stderr(log):
        outcome = cli("compare", *EXAMPLE, "--fusion", "single,wfbp", "--scheduler", "baseline")
    assert (outcome.status, list(done)) == (0, [])


def test_the_function_reports_every_policy(example):
    told = []
    policies = {"fusion": ["single", "wfbp"], "scheduler": ["baseline"]}
    itercast.compare(**example, **policies, progress=lambda *counts: told.append(counts))
    assert told == [(0, 2), (1, 2), (2, 2)]


def test_a_name_cannot_steer_the_terminal_that_shows_the_log(log):
    with redirect_stderr(log), output.working("Exporting \x1b[2J") as progress:
        progress("at \x1b[1m")
        log.wait_for(": at ")
    assert "\x1b" not in log.getvalue()


def test_a_terminal_gets_a_spinner_and_no_lines(log, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    log.isatty = lambda: True
    with redirect_stderr(log), output.counting("Comparing [/red]") as progress:
        progress(1, 4)
        log.wait_for("Comparing [/red]: 1 of 4")
    assert " s)\n" not in log.getvalue()


def press():
    signal.raise_signal(signal.SIGINT)


def press_in_a_finalizer():
    weakref.finalize(Log(), press)


def press_and_swallow():
    with suppress(BaseException):
        press()


def press_and_disguise():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize(
    "interrupt", [press, press_in_a_finalizer, press_and_swallow, press_and_disguise]
)
def test_ctrl_c_ends_the_work_wherever_it_lands(cli, monkeypatch, tmp_path, interrupt):
    went_on = []

    def delay():
        interrupt()
        for _ in range(PATIENCE_S * 100):
            threading.Event().wait(0.01)
        went_on.append(True)

    delay_replays(monkeypatch, delay)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = cli("compare", *EXAMPLE, "--report", "report.html")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (outcome.status, outcome.out, outcome.err, went_on) == (130, "", "", [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layers.csv", "pair.yaml"]


PRESSED_WHILE_WRITING = """
import os, signal, sys
from itercast.cli import main
signal.signal(signal.SIGINT, getattr(signal, sys.argv[1]))
os.fsync = lambda file: signal.raise_signal(signal.SIGINT)
main(["export", "layers.csv", "-o", "out/layers.etz"])
"""


@pytest.mark.parametrize(
    ("handler", "status", "left"),
    [("default_int_handler", 130, []), ("SIG_IGN", 0, ["layers.etz"])],
)
def test_ctrl_c_while_writing_leaves_nothing(tmp_path, handler, status, left):
    (tmp_path / "out").mkdir()
    command = [sys.executable, "-c", PRESSED_WHILE_WRITING, handler]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert b"Traceback" not in done.stderr
    assert (done.returncode, [path.name for path in (tmp_path / "out").iterdir()]) == (status, left)
