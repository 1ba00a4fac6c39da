"""Builds and steps one worker's envs, in any process. Nothing here is public."""
