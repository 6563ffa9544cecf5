"""Tells bad input and a machine's limits from bugs."""

import errno

from itercast_schemas.errors import ItercastError
from itercast_schemas.files import reason_of

# What CPython, the dynamic loader, protobuf and C++ libraries say where an allocation fails.
_NO_MEMORY = ("can't start new thread", "failed to map segment", "alloc failed", "bad_alloc")


def explained(error: BaseException) -> str | None:
    """The message for the user, or None for a bug."""
    if _is_lack_of_memory(error):
        return (
            "this machine ran out of memory. Free some, raise the limit, or use a larger machine."
        )
    if isinstance(error, ItercastError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: " * bool(error.filename) + f"{reason_of(error)}."
    return None


def _is_lack_of_memory(error: BaseException | None) -> bool:
    """A reader may have taken it for damage, and a clean-up may have failed in its wake."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if not isinstance(error, ItercastError) and any(each in str(error) for each in _NO_MEMORY):
        return True
    return _is_lack_of_memory(error.__cause__ or error.__context__)
