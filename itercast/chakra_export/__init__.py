"""Writes a trace on a system as a folder that stock ASTRA-sim 2 runs."""
