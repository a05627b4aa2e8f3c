"""Drafts a study file from a script's source, which is never run."""

from hpctl.init.study_yaml import Draft, draft

__all__ = ["Draft", "draft"]
