"""Puts a report's text, data, script and plotting library into one file."""

import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from itercast.report.html.markup import Markup, element, folded, joined, note, section, table
from itercast.version import __version__
from itercast_schemas.files import write_atomically
from itercast_simulator.system.model import System
from itercast_simulator.system_files.writer import system_yaml

# Even a name that got past the escaping could then load nothing and send nothing.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data: blob:; base-uri 'none'; form-action 'none'"
)


def write_page(
    path: Path,
    title: str,
    answer: str,
    warnings: Sequence[str],
    sections: Iterable[Markup],
    script: str,
    data: Mapping[str, Any],
) -> None:
    """`script` is the file that draws `data`."""
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    head = [
        Markup('<meta charset="utf-8">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Markup('<link rel="icon" href="data:,">'),
        element("title", title),
        element("style", Markup((files / "report.css").read_text("utf-8"))),
    ]
    # Within a script, only `<` can end the element or start a comment.
    encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    own = ((files / name).read_text("utf-8") for name in ("common.js", script))
    body = [
        element("h1", title),
        element("p", answer, class_="answer"),
        element("ul", *(element("li", each) for each in warnings), class_="warnings"),
        *sections,
        element("script", Markup(encoded), type="application/json", id="data"),
        *(element("script", Markup(code)) for code in (get_plotlyjs(), *own)),
    ]
    page = element("html", element("head", *head), element("body", *body), lang="en")
    with write_atomically(path) as file:
        file.write(f"<!DOCTYPE html>\n{page}\n".encode())


def plot(name: str) -> Markup:
    return element("div", id=name, class_="plot")


def inputs_section(
    command: str, settings: Mapping[str, object], systems: Iterable[System]
) -> Markup:
    versions = {"itercast": __version__, "Python": platform.python_version()}
    versions["plotly"] = metadata.version("plotly")
    rows = [(name, _shown(value)) for name, value in settings.items()]
    return section(
        "To repeat this",
        element("code", command),
        note("A word in capitals, such as TRACE, stands for what was given as a Python object."),
        table([("Setting", "Value"), *rows, *versions.items()], labels=2),
        joined(
            folded(f"The system {system.name}, as a file", element("pre", system_yaml(system)))
            for system in systems
        ),
        note("A system's file has every figure that is not at its default, with --set applied."),
    )


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={each}" for key, each in value.items()) or "none"
    return str(value)
