"""The text workloads of ASTRA-sim version 1. See docs/reference/chakra.md."""
