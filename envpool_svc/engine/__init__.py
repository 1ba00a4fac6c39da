"""Private: launches, dispatches to and supervises workers, in NumPy alone."""
