"""Finds better buckets than the named policies do, and stores and replays plans."""
