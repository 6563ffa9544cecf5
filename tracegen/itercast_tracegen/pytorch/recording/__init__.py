"""Watches torch's dispatcher during a step, and lists what happens as events."""
