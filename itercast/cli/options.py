"""Gives a command the options that its function declares, and the arguments that several share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from itercast_schemas.options import OptionTable

_Command = Callable[..., None]


def option(flag: str, metavar: str | None, text: str, *aliases: str) -> Any:
    return typer.Option(flag, *aliases, metavar=metavar, help=text, show_default=False)


def argument(metavar: str, text: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=text)


TraceArgument = Annotated[
    str, argument("TRACE", "An .etz file, any other format that can be read, or a workload's name.")
]
TraceOrModel = Annotated[
    str, argument("TRACE", "A trace, or any model that export takes, with that command's options.")
]
SYSTEM = option("--system", "S", "A YAML file, or a preset's name.")
SystemOption = Annotated[str, SYSTEM]
Json = Annotated[bool, option("--json", None, "Print one JSON object.")]


def with_options(table: OptionTable) -> Callable[[_Command], _Command]:
    """The command gets those that were given as `**keywords`, ready for its function."""

    def decorate(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = {name: each for name, each in table.items() if name not in {p.name for p in own}}

        @wraps(command)
        def parsed(**given: Any) -> None:
            for name, each in added.items():
                if (value := given.pop(name)) is not None:
                    given[name] = each.parsed(value)
            command(**given)

        options = (
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=typer.Option(
                    None, each.flag, metavar=each.metavar, help=each.help, show_default=False
                ),
                annotation=each.on_command_line,
            )
            for name, each in added.items()
        )
        vars(parsed)["__signature__"] = inspect.Signature([*own, *options])
        return parsed

    return decorate
