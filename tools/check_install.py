"""Installs itercast into new environments outside the checkout, and uses it there as a user would.

By default it checks a wheel built from the sdist. --all adds a git URL and the `torch` extra.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PACKAGE_FILE = re.compile(r"(?:\w+/)?(itercast(?:_\w+)?/.*)")
_ONNX_MODEL = """
import numpy, onnx
from onnx import helper, numpy_helper
x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [8, 64]) for n in "xy")
weight = numpy_helper.from_array(numpy.ones((64, 64), numpy.float32), "weight")
product = helper.make_node("MatMul", ["x", "weight"], ["y"])
onnx.save(helper.make_model(helper.make_graph([product], "m", [x], [y], [weight])), "model.onnx")
"""


def run(folder: Path, *command: object, status: int = 0, shows: str = "") -> str:
    done = subprocess.run(
        list(map(str, command)), cwd=folder, capture_output=True, text=True, check=False
    )
    output = done.stdout + done.stderr
    if done.returncode != status or shows not in output:
        sys.exit(f"failed: {shlex.join(map(str, command))}\n{output}")
    return output


def built_wheel(folder: Path) -> Path:
    """From a copy of what git has, so that no stale build folder or ignored file can help."""
    tracked = run(ROOT, "git", "ls-files", "-z").split("\0")[:-1]
    for name in tracked:
        (copy := folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes((ROOT / name).read_bytes())
    run(folder, sys.executable, "-m", "build", "--outdir", folder, "source")
    (wheel,) = folder.glob("*.whl")
    due = {found[1] for found in map(_PACKAGE_FILE.fullmatch, tracked) if found}
    with zipfile.ZipFile(wheel) as archive:
        if missing := sorted(due - set(archive.namelist())):
            sys.exit(f"the wheel lacks: {', '.join(missing)}")
    return wheel


def installed(folder: Path, *requirements: object) -> Path:
    """Returns the environment's folder of programs."""
    folder.mkdir()
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, folder / "env/bin/python", "-m", "pip", "install", *requirements)
    return folder / "env/bin"


def check_without_extras(folder: Path, source: object) -> None:
    programs = installed(folder, source)
    itercast = programs / "itercast"
    run(folder, programs / "python", "-c", _ONNX_MODEL)
    run(folder, itercast, "export", "model.onnx", "-o", "model.etz", shows="4,096 trainable")
    replay = ("model.etz", "--system", "dgx-h100")
    run(folder, itercast, "simulate", *replay, "--report", "a.html", shows="Iteration time")
    sweep = (itercast, "sweep", *replay, "--vary", "ranks=8,64", "-o", "rows.csv")
    run(folder, *sweep, "--report", "b.html", shows="Best of 2 points")
    run(folder, *sweep, "--cluster", "127.0.0.1:0", status=2, shows="pip install distributed")
    run(folder, itercast, "export", "resnet50", "-o", "x.etz", status=2, shows="pip install torch")
    print(f"ok     without extras: {source}")


def check_readme(folder: Path, wheel: Path) -> None:
    programs = installed(folder, "-c", ROOT / "constraints.txt", f"{wheel}[torch]")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for code in re.findall(r"^```python\n(.*?)^```", readme, re.M | re.S):
        run(folder, programs / "python", "-c", code)
    commands = re.findall(r"^\$ itercast (.*)\n((?:(?![$`]).*\n)*)", readme, re.M)
    for line, shown in commands:
        run(folder, programs / "itercast", *shlex.split(line), shows=shown)
    print(f"ok     the README's {len(commands)} commands, with [torch]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        wheel = built_wheel(folder := Path(scratch))
        check_without_extras(folder / "wheel", wheel)
        if arguments.all:
            check_without_extras(folder / "git", f"git+{ROOT.as_uri()}")
            check_readme(folder / "torch", wheel)


if __name__ == "__main__":
    main()
