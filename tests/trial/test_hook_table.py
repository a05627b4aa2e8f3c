import importlib

from hpd.trial import integrations


def test_every_registered_hook_exists():
    """A misspelt one would show only as a note, in a trial that imports its library."""
    for hook in integrations._HOOKS:
        module, _, function = hook.rpartition(".")
        assert callable(
            vars(importlib.import_module(f"{integrations.__name__}.{module}"))[function]
        )
