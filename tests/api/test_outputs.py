"""No output replaces a file of another kind, and a signal leaves no part of one."""

import signal
import subprocess
import sys
import zipfile

import pytest

import itercast
from itercast_schemas.file_kinds import FileKind, kind_of
from small_traces import EXAMPLE_SYSTEM, EXAMPLE_TABLE

WRITERS = {
    FileKind.TRACE: lambda case, path: itercast.export(case["trace"]).save(path),
    FileKind.PLAN: lambda case, path: itercast.simulate(**case).plan.save(path),
    FileKind.TIMELINE: lambda case, path: itercast.simulate(**case, timeline=path),
    FileKind.REPORT: lambda case, path: itercast.compare(**case, fusion="ddp", report=path),
    FileKind.GRAPHML: lambda case, path: itercast.convert(case["trace"], path, to="graphml"),
    FileKind.LAYERS: lambda case, path: itercast.convert(case["trace"], path, to="layers"),
    FileKind.SWEEP: lambda case, path: itercast.sweep(*case.values(), {"ranks": [2]}, output=path),
    FileKind.SYSTEM: lambda case, path: itercast.Calibration(
        system=itercast.load_system("dgx-a100"),
        fitted={},
        undetermined=[],
        residuals=[],
        warnings=[],
    ).save(path),
}
USERS_FILES = {
    "train.py": "class Net:\n    dimensions: [int]\n",
    "__init__.py": "",
    "profile.json": '{"traceEvents":[{"ph":"X","name":"step","pid":1,"tid":0}]}',
    "job.json": '{"ranks": 8}',
    "index.html": "<!DOCTYPE html>\n<html><body>Notes</body></html>",
    "prices.csv": "ranks,price\n2,10\n",
}


def test_each_output_replaces_its_own_kind_and_no_other(example, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name, text in USERS_FILES.items():
        (folder / name).write_text(text)
    with zipfile.ZipFile(folder / "weights.pt", "w") as archive:
        archive.writestr("weights/data.pkl", "")
    for kind in FileKind:
        (folder / kind.name).touch()
        for _ in range(2):
            WRITERS[kind](example, folder / kind.name)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for kind, write in WRITERS.items():
        for path in before.keys() - {folder / kind.name}:
            with pytest.raises(itercast.ConfigError, match="is not replaced"):
                write(example, path)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("\ufeff" + EXAMPLE_TABLE, FileKind.LAYERS),
        (EXAMPLE_SYSTEM, FileKind.SYSTEM),
        ("# Ours.\nbase: dgx-h100\n", FileKind.SYSTEM),
    ],
)
def test_a_file_that_a_person_wrote_has_its_kind(text, kind):
    assert kind_of(text.encode()) is kind


@pytest.mark.parametrize(
    "line",
    [
        "export layers.csv -o",
        "simulate layers.csv --system dgx-a100 --save-plan",
        "simulate layers.csv --system dgx-a100 --timeline",
        "sweep layers.csv --system dgx-a100 --vary ranks=8 -o new.csv --report",
        "convert layers.csv --to graphml -o",
        "calibrate layers.csv --system dgx-a100 -o",
    ],
)
def test_commands_refuse_it_before_they_read_anything(cli, tmp_path, line):
    (tmp_path / "layers.csv").write_text("damaged")
    (tmp_path / "notes.txt").write_text("mine")
    outcome = cli(*line.split(), "notes.txt")
    assert (outcome.status, "notes.txt: exists" in outcome.err) == (2, True)


SIGNALLED = """
import os, signal, sys
from pathlib import Path
from itercast_schemas.files import write_atomically
blow = int(sys.argv[1])
signal.signal(blow, getattr(signal, sys.argv[2]))
with write_atomically(Path("out")) as file:
    file.write(b"half")
    os.kill(os.getpid(), blow)
"""


@pytest.mark.parametrize(
    ("blow", "handler", "status", "left"),
    [
        (signal.SIGTERM, "SIG_DFL", 143, []),
        (signal.SIGHUP, "SIG_DFL", 129, []),
        (signal.SIGHUP, "SIG_IGN", 0, ["out"]),
    ],
)
def test_a_signal_while_writing_leaves_the_whole_file_or_nothing(
    tmp_path, blow, handler, status, left
):
    command = [sys.executable, "-c", SIGNALLED, str(int(blow)), handler]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert (done.returncode, done.stderr, [p.name for p in tmp_path.iterdir()]) == (
        status,
        b"",
        left,
    )
