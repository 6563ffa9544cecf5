"""Long lists of names, shortened for a message."""

from collections.abc import Iterable


def some_of(names: Iterable[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(names))
    hidden = len(unique) - most
    return ", ".join(unique[:most]) + (f" and {hidden} more" if hidden > 0 else "")
