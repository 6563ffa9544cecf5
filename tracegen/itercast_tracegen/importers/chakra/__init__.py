"""Chakra execution traces, as their various writers produce them. See docs/reference/chakra.md."""

from itercast_tracegen.importers.chakra.file_set import chakra_files, is_chakra, rank_files
from itercast_tracegen.importers.chakra.reader import read_chakra

__all__ = ["chakra_files", "is_chakra", "rank_files", "read_chakra"]
