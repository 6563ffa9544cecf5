"""What `convert` tells the writer of a format."""

from typing import NamedTuple

from itercast_schemas.options import Keywords
from itercast_schemas.trace import Trace
from itercast_simulator.system.model import System


class Conversion(NamedTuple):
    original: Trace
    """Before --anonymize."""
    system: System | None
    keywords: Keywords
