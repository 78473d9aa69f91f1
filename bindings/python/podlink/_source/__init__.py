"""Reads a user's iterable into the source of a feed or a task runner."""
