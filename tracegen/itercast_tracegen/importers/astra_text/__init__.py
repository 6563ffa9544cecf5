"""The text workloads of ASTRA-sim version 1. See docs/reference/chakra.md."""

from itercast_tracegen.importers.astra_text.iteration import read_astra_workload
from itercast_tracegen.importers.astra_text.parser import is_astra_workload

__all__ = ["is_astra_workload", "read_astra_workload"]
