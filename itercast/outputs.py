"""Checks a run's output files before it starts."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from itercast.loading import FilePath
from itercast_schemas.errors import ConfigError
from itercast_schemas.file_kinds import FileKind
from itercast_schemas.files import check_output

# A sweep's store judges its own `--output`, whose first line a kill may have torn.
_KIND_OF_FLAG = {
    "--output": None,
    "--report": FileKind.REPORT,
    "--save-plan": FileKind.PLAN,
    "--timeline": FileKind.TIMELINE,
}


def check_outputs(outputs: Mapping[str, FilePath | None], inputs: Iterable[object]) -> None:
    """`outputs` go by their flags. None may be an input, or the same file as another."""
    inputs, flags = list(inputs), dict[Path, str]()
    for flag, path in outputs.items():
        if path is not None:
            check_output(Path(path), _KIND_OF_FLAG[flag], *inputs)
            if (other := flags.setdefault(Path(path).resolve(), flag)) != flag:
                raise ConfigError(f"{other} and {flag} name the same file, {path}.")
