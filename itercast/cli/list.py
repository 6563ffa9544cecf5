"""The command that lists what is built in."""

from typing import Annotated

import typer

from itercast import ConfigError
from itercast.cli.options import Json
from itercast.cli.output import show_json, show_text
from itercast.report.plain import paragraph, sections
from itercast_schemas.errors import unknown_name
from itercast_simulator.fusion import FUSION_POLICIES
from itercast_simulator.policies.user_policies import load_entry_points
from itercast_simulator.schedulers import SCHEDULERS
from itercast_simulator.system_files.parser import parse_accelerator, preset_names, system_preset
from itercast_workloads.registry import WORKLOADS

_TOPICS = {
    "workloads": ("workloads",),
    "systems": ("systems",),
    "accelerators": ("accelerators",),
    "policies": ("fusion", "schedulers"),
}


def command(
    topic: Annotated[str | None, typer.Argument(metavar=f"[{'|'.join(_TOPICS)}]")] = None,
    as_json: Json = False,
) -> None:
    """List what is built in.

    \b
    Example:
      itercast list systems
    """
    if topic is not None and topic not in _TOPICS:
        raise ConfigError(unknown_name("topic", topic, _TOPICS))
    catalogue = _catalogue()
    shown = {title: catalogue[title] for title in (_TOPICS[topic] if topic else catalogue)}
    if as_json:
        show_json(
            {
                title: [{"name": name, "description": text} for name, text in entries.items()]
                for title, entries in shown.items()
            }
        )
    else:
        show_text(sections(*(_section(title, entries) for title, entries in shown.items())))


def _catalogue() -> dict[str, dict[str, str]]:
    load_entry_points()
    systems = map(system_preset, preset_names("systems"))
    accelerators = map(parse_accelerator, preset_names("accelerators"))
    return {
        "workloads": {name: workload.description for name, workload in WORKLOADS.items()},
        "systems": {
            each.name: f"{' x '.join(str(d.size) for d in each.dimensions)}. {each.description}"
            for each in systems
        },
        "accelerators": {each.name: each.description for each in accelerators},
        "fusion": {name: policy.description for name, policy in FUSION_POLICIES.items()},
        "schedulers": {name: scheduler.description for name, scheduler in SCHEDULERS.items()},
    }


def _section(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries))
    lines = [
        paragraph(f"  {name:{width}}  {text}", indent=" " * (width + 4))
        for name, text in entries.items()
    ]
    return "\n".join([title.capitalize(), *lines])
