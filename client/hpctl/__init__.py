"""Submit, follow and read hpd's studies from Python.

    study = hpctl.submit("study.yaml")
    study.wait()
    study.best().params

Only the names in `__all__` are public. They load on first use, so that the command starts quickly.
"""

__all__ = [
    "Attempt",
    "Best",
    "Card",
    "DryRun",
    "HpdError",
    "NoDaemon",
    "Options",
    "Refusal",
    "Stage",
    "Status",
    "Study",
    "StudyFailed",
    "Trial",
    "WaitTimeout",
    "Why",
    "dry_run",
    "gpus",
    "studies",
    "study",
    "submit",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hpctl.api.functions import dry_run, gpus, studies, study, submit
    from hpctl.api.results import Attempt, Best, Card, Status, Trial, Why
    from hpctl.api.study import Study, StudyFailed
    from hpctl.pbt_ancestry import Stage
    from hpctl.submission.options import Options
    from hpctl.submission.submit_request import DryRun
    from hpctl.terminal.progress import WaitTimeout
    from hpd.protocol.errors import HpdError, NoDaemon, Refusal
else:
    _NAMES = {
        "hpctl.api.functions": "dry_run gpus studies study submit",
        "hpctl.api.study": "Study StudyFailed",
        "hpctl.pbt_ancestry": "Stage",
        "hpctl.submission.options": "Options",
        "hpctl.api.results": "Attempt Best Card Status Trial Why",
        "hpctl.submission.submit_request": "DryRun",
        "hpctl.terminal.progress": "WaitTimeout",
        "hpd.protocol.errors": "HpdError NoDaemon Refusal",
    }

    def __getattr__(name):
        from importlib import import_module

        for module, names in _NAMES.items():
            if name in names.split():
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'hpctl' has no attribute {name!r}")

    def __dir__():
        return __all__
