"""Drafts a study file from a script's source, which is never run."""
