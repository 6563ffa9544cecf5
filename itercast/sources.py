"""Tells what a MODEL or TRACE argument is. Files go by their content, not their suffix."""

import os
import re
import shlex
from enum import Enum
from pathlib import Path

from itercast_schemas.errors import ItercastError, unknown_name
from itercast_schemas.etz import ZIP_SIGNATURE
from itercast_schemas.files import read_start
from itercast_workloads.registry import WORKLOADS

HUGGING_FACE_PREFIX = "hf:"
_FACTORY = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")
# An ONNX model starts with its field 1, the IR version. No text starts with a backspace.
_ONNX_SIGNATURE = b"\x08"


class Source(Enum):
    WORKLOAD = "a built-in workload"
    HUGGING_FACE = "a Hugging Face model"
    FACTORY = "a factory"
    ARCHIVE = "a zip archive"
    ONNX = "an ONNX model"
    CHAKRA = "a Chakra set"
    PROFILER = "a profiler trace"
    ASTRA_WORKLOAD = "an ASTRA-sim workload"
    TABLE = "a layer table"


def identify(given: str | os.PathLike[str], error: type[ItercastError]) -> Source:
    """A path object always means a file, as `./resnet50` does on the command line."""
    if isinstance(given, str):
        if given in WORKLOADS:
            return Source.WORKLOAD
        if given.startswith(HUGGING_FACE_PREFIX):
            return Source.HUGGING_FACE
        if _FACTORY.fullmatch(given) and not os.path.exists(given):  # noqa: PTH110 - never raises
            return Source.FACTORY
    path = Path(given)
    if not os.path.exists(path):  # noqa: PTH110
        if foreign := _foreign_trace(path):
            return foreign
        if isinstance(given, str) and not path.suffix and path.name == given:
            raise error(f"no such file, and an {unknown_name('workload', given, WORKLOADS)}")
        raise error(f"{path}: no such file.")
    return _identify_file(path, error)


def _identify_file(path: Path, error: type[ItercastError]) -> Source:
    if path.is_dir():
        if foreign := _foreign_trace(path):
            return foreign
        model = shlex.quote(f"{HUGGING_FACE_PREFIX}{path}")
        raise error(f"{path}: is a folder. For a Hugging Face model in it, export {model}.")
    if path.suffix == ".py":
        model = shlex.quote(f"{path}:build")
        raise error(f"{path}: name the function that builds the model: export {model}.")
    start = read_start(path, len(ZIP_SIGNATURE), error)
    if not start:
        raise error(f"{path}: the file is empty.")
    # A file that is cut off inside the signature is still a truncated trace.
    if ZIP_SIGNATURE.startswith(start):
        return Source.ARCHIVE
    if foreign := _foreign_trace(path):
        return foreign
    return Source.ONNX if start.startswith(_ONNX_SIGNATURE) else Source.TABLE


def _foreign_trace(path: Path) -> Source | None:
    """`path` is a file, a folder, or the prefix of a set's files."""
    from itercast_tracegen.importers import chakra

    if chakra.is_chakra(path):
        return Source.CHAKRA
    from itercast_tracegen.importers import astra_text, profiler

    if profiler.is_profiler_trace(path):
        return Source.PROFILER
    return Source.ASTRA_WORKLOAD if astra_text.is_astra_workload(path) else None
