"""Simulates every point of a grid of settings, on this machine's cores or on a Dask cluster."""
