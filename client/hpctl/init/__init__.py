"""Drafts a study file from a command: its script's source, its config file, or its Hydra config."""
