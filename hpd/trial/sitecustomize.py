"""Runs at the start of every Python process of a trial, from the top of the runtime copy.

Any Python may meet this file on its PYTHONPATH, so it keeps to syntax that all of them know.
"""

import os
import sys


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    supported = sys.version_info >= (3, 9)
    if supported:
        from hpd.trial import integrations, snapshot
        from hpd.trial.files import wrappers

        wrappers.install()
        snapshot.install()
        integrations.install()
    while here in sys.path:
        sys.path.remove(here)

    # The user's environment may have a sitecustomize of its own, which this one has hidden.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)

    finish = None
    if supported and "HPD_TEMPLATE" in os.environ:
        from hpd.trial.forkserver import template

        finish = template.become_trial()
    elif os.environ.get("HPD_TEMPLATE", "").startswith("script:"):
        os._exit(1)  # too old for a template, it would run the script outside any trial
    if supported:
        snapshot.enter_trial()
        wrappers.enter_trial()
        integrations.enter_trial()
    if finish:
        finish()


if __name__ == "sitecustomize":
    _start()
