"""Workers on a Ray cluster. Nothing here is public."""
