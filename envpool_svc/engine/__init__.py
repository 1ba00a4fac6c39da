"""Launches, dispatches to and supervises workers, in NumPy alone. Nothing here is public."""
