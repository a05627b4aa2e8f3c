"""What a training script may call: `params`, `report`, `checkpoint` and `last_checkpoint`.

Every Python process of a trial imports this module at start-up, so the API loads on first use.
"""

__version__ = "0.1.0"
__all__ = ["checkpoint", "last_checkpoint", "params", "report"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hpd.trial.api import checkpoint, last_checkpoint, params, report
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'hpd' has no attribute {name!r}")
        from hpd.trial import api

        return getattr(api, name)
