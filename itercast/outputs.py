"""The files that a run can write, and their check before it starts."""

from collections.abc import Iterable
from pathlib import Path

from itercast_schemas.errors import ConfigError
from itercast_schemas.file_kinds import FileKind
from itercast_schemas.files import check_output
from itercast_schemas.options import File, Options, option


class _Output(File, frozen=True, kw_only=True):
    kind: FileKind | None


class Outputs(Options):
    # A sweep's store judges its own file, whose first line a kill may have torn.
    output: Path | None = option(_Output("The rows; .jsonl for JSON Lines.", "OUT.csv", kind=None))
    save_plan: Path | None = option(_Output("Store the plan.", "FILE", kind=FileKind.PLAN))
    timeline: Path | None = option(
        _Output("Write a timeline for Perfetto.", "OUT.json", kind=FileKind.TIMELINE)
    )
    report: Path | None = option(
        _Output("Write a report to send around.", "OUT.html", kind=FileKind.REPORT)
    )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def check(self, inputs: Iterable[object]) -> None:
        """None may be an input, or the same file as another."""
        inputs, flags = list(inputs), dict[Path, str]()
        for name, each in self.table.items():
            if (path := getattr(self, name)) and isinstance(each, _Output):
                check_output(path, each.kind, *inputs)
                if (other := flags.setdefault(path.resolve(), each.flag)) != each.flag:
                    raise ConfigError(f"{other} and {each.flag} name the same file, {path}.")
