"""Writes a trace on a system as a folder that stock ASTRA-sim 2 runs."""

from itercast.chakra_export.folder import check_folder
from itercast.chakra_export.writer import astra_command, write_chakra

__all__ = ["astra_command", "check_folder", "write_chakra"]
