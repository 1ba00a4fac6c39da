"""Counts, times and traces. Nothing here is public."""
