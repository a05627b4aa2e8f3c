"""Reads a study, from YAML, TOML, JSON or a dict, into the spec that the daemon takes."""

from hpctl.studyfile.study import Loaded, load, load_mapping, load_on_end

__all__ = ["Loaded", "load", "load_mapping", "load_on_end"]
