"""Lists the names that the docs give to users. Run it to add the new ones to public_api.txt."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer.main

import itercast
import itercast.runtime
from itercast.cli import _app

PINNED = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).resolve().parents[2]
# These have other attributes too, which are internal.
_OFFERED = {"Trace": ("save", "to_networkx", "warnings"), "System": ("name", "ranks")}


def _function(name, function):
    yield f"{name}()", [name]
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "required" if each.default is each.empty else f"default {each.default!r}"
        if each.kind is each.KEYWORD_ONLY:
            yield f"{name}({each.name}): keyword, {default}", [name, each.name]
        elif each.name != "self":
            yield f"{name}({each.name}): place {place}, {default}", [name]


def _class(name, kind):
    role = "an error" if issubclass(kind, itercast.ItercastError) else "a class"
    yield f"{name}: {role}", [name]
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    members = () if issubclass(kind, Exception) else {*fields, *dir(kind)}
    for member in (each for each in _OFFERED.get(name, members) if not each.startswith("_")):
        if member not in fields and inspect.isfunction(getattr(kind, member)):
            yield from _function(f"{name}.{member}", getattr(kind, member))
        else:
            yield f"{name}.{member}", [member]


def surface():
    """All that a program can reach, each with the names that a page would have to show."""
    lines = {}
    for module, prefix in ((itercast, ""), (itercast.runtime, "runtime.")):
        for name in (each for each in module.__all__ if each != "__version__"):
            found = getattr(module, name)
            lines.update((_class if inspect.isclass(found) else _function)(prefix + name, found))
    for name, command in typer.main.get_command(_app("")).commands.items():
        flags = (flag for each in command.params for flag in each.opts if flag.startswith("-"))
        lines |= {f"$ itercast {name} {flag}".strip(): [flag or name] for flag in ("", *flags)}
    return lines


def documented(root=ROOT):
    """A keyword counts as shown where its flag is, since the docs say that they match."""
    pages = [root / "README.md", *root.glob("docs/**/*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages if page.stem != "architecture")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = set(re.findall(r"[\w-]+", code))
    words |= {word.removeprefix("--").replace("-", "_") for word in words}
    shown = surface().items()
    return {line for line, names in shown if {n.rpartition(".")[2] for n in names} <= words}


if __name__ == "__main__":
    kept = PINNED.read_text().splitlines()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(documented().union(kept))))
