"""Worker processes on this machine. Nothing here is public."""
