"""Builds, resets and steps a worker's envs. Nothing here is public."""
