"""Writes tables, JSON, progress and logs to a terminal."""
