"""Finds the function that `file.py:name` or `package.module:name` stands for."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from itercast_schemas.errors import ExportError, unknown_name
from itercast_tracegen.pytorch.process_state import isolated
from itercast_tracegen.pytorch.user_errors import user_code


@dataclass
class _Folder:
    """Importable only for a while, so that two folders can each have their own `model.py`."""

    path: Path
    is_private: bool
    modules: dict[str, ModuleType] = field(default_factory=dict)

    @contextmanager
    def importable(self) -> Iterator[None]:
        before = set(sys.modules)
        sys.modules.update({n: module for n, module in self.modules.items() if n not in before})
        sys.path.insert(0, str(self.path))
        try:
            yield
        finally:
            if str(self.path) in sys.path:
                sys.path.remove(str(self.path))
            if self.is_private:
                self._withdraw_modules(set(sys.modules) - before)

    def _withdraw_modules(self, added: set[str]) -> None:
        own = {name for name in added if "." not in name and self._holds(name)}
        for name in added:
            if name.partition(".")[0] in own:
                self.modules[name] = sys.modules.pop(name)

    def _holds(self, name: str) -> bool:
        members = getattr(sys.modules[name], "__dict__", {})
        places = [*members.get("__path__", ())] or [members.get("__file__")]
        return any(isinstance(p, str) and Path(p).parent == self.path for p in places)


@dataclass(frozen=True)
class LoadedFunction:
    function: Callable[..., Any]
    folder: _Folder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.folder.importable():
            return self.function(*args, **kwargs)


def imports_of(function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Keeps a loaded function's folder importable, for what it returned to import from later."""
    return function.folder.importable() if isinstance(function, LoadedFunction) else nullcontext()


def load_factory(spec: str) -> LoadedFunction:
    """Import `file.py:name` or `package.module:name`. This runs the file."""
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise ExportError(
            f"{spec!r} names no function. Write file.py:function or package.module:function."
        )
    is_file = source.endswith(".py") or "/" in source
    if is_file and not Path(source).is_file():
        raise ExportError(f"{source}: no such file.")
    folder = _Folder(Path(source).resolve().parent if is_file else Path.cwd(), is_private=is_file)
    importlib.invalidate_caches()
    with isolated(), folder.importable(), user_code(f"importing {source}"):
        module = _run_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    return LoadedFunction(_function_in(module, name, source), folder)


def _run_file(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Not through cached bytecode, which misses an edit of the same length in the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _function_in(module: ModuleType, name: str, source: str) -> Callable[..., Any]:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            choices = [n for n in dir(found) if n[0] != "_" and callable(getattr(found, n, None))]
            raise ExportError(f"{source}: {unknown_name('function', part, choices)}")
        found = getattr(found, part)
    if not callable(found):
        raise ExportError(f"{source}: {name} is of type {type(found).__name__}, not a function.")
    function: Callable[..., Any] = found
    return function
