"""Checks for the optional packages."""

import importlib.util

from itercast_schemas.errors import ExportError, ItercastError

# Named one by one, since the name `itercast` on PyPI is not ours.
_PACKAGES_OF = {"torch": "torch", "hf": "torch transformers", "cluster": "distributed"}


def require(
    module: str, extra: str, user: str = "this model", error: type[ItercastError] = ExportError
) -> None:
    if importlib.util.find_spec(module) is None:
        command = f"python -m pip install {_PACKAGES_OF[extra]}"
        raise error(f"{user} needs {module}, which is not installed. Run: {command}")
