"""Runs a program under a policy: its buckets, their operations, and the period."""
