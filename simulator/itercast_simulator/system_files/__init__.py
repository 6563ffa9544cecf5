"""Reads and writes systems: YAML, the presets, and the files of ASTRA-sim."""
