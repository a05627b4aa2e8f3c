"""Reads a study file, in YAML, TOML or JSON, into the spec that the daemon takes."""

from hpctl.studyfile.study import Loaded, load

__all__ = ["Loaded", "load"]
