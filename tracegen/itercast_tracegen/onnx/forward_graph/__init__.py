"""Turns the file's graph into a flat list of operators with static shapes."""
