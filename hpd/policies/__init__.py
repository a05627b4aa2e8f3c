"""Policies decide how long each trial runs."""
