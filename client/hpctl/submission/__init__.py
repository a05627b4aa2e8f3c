"""Turns a study file, a dict or a command into a request to the daemon."""
