"""Digests of code, which tell whether a stored result still holds."""

import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_PLAIN = (str, bytes, bool, int, float, complex, type(None))
_OURS = ("itercast", "itercast_schemas", "itercast_simulator")


def source_digest(package: str) -> str:
    """Of a top-level package's code and presets, since a version number misses most edits."""
    digest = hashlib.sha256()
    if package and package not in sys.stdlib_module_names and (spec := find_spec(package)):
        folders = map(Path, spec.submodule_search_locations or ())
        files = [p for each in folders for p in each.rglob("*") if p.suffix in (".py", ".yaml")]
        for path in sorted(files) or [Path(str(spec.origin))] * spec.has_location:
            digest.update(path.read_bytes())
    return digest.hexdigest()


# For code that is loaded once and for all.
installed_digest = cache(source_digest)


def function_digest(function: object) -> str:
    """Of its code, and of the functions, classes and values that it reaches.

    Comments, line numbers and the rest of its file do not count. An installed package counts whole.
    """
    digest, waiting = hashlib.sha256(), [function]
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no other takes its id.
    while waiting:
        each = waiting.pop()
        if type(each) in _PLAIN:
            word = repr(each)
        elif id(each) in seen:
            word = f"as {seen[id(each)][0]}"
        else:
            # Which equal constants are one object depends on how the code was loaded.
            if not isinstance(each, tuple | frozenset):
                seen[id(each)] = len(seen), each
            waiting += (parts := list(_parts(each)))
            word = f"{type(each).__name__} of {len(parts)}"
        digest.update(f"{word}\n".encode())
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[object]:
    if type(value) in (tuple, list):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, ModuleType | type):
        yield from _members(value)
    elif inner := getattr(value, "__wrapped__", None) or getattr(value, "fget", None):
        yield inner
    else:
        with suppress(Exception):  # What cannot be pickled, such as a lock, counts by its type.
            reduced = value.__reduce_ex__(4)
            for part in [reduced] if isinstance(reduced, str) else reduced:
                yield list(part) if isinstance(part, Iterator) else part


def _parts_of_function(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            yield cell.cell_contents
    if installed := _installed(function.__globals__.get("__name__")):
        yield from (installed, function.__qualname__)
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
    for step in _instructions(function.__code__):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield function.__globals__.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            yield source_digest(step.argval.partition(".")[0])


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _members(holder: ModuleType | type) -> Iterator[object]:
    yield holder.__name__
    if installed := _installed(holder.__module__ if isinstance(holder, type) else holder.__name__):
        yield installed
        return
    yield getattr(holder, "__bases__", None)
    for name, member in vars(holder).items():
        if callable(member) or not name.startswith("__"):
            yield name, member


def _installed(module: str | None) -> str | None:
    """None for the user's own code. Ours counts elsewhere."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package in _OURS:
        return package
    file = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    is_installed = package != "__main__" and {"site-packages", "dist-packages"} & set(file.parts)
    return installed_digest(package) if is_installed else None
