"""What each search method needs."""

import shlex
import sys
from importlib import invalidate_caches
from importlib.util import find_spec

from hpd.protocol.errors import Refusal
from hpd.protocol.spec import StudySpec

_PACKAGES = {"gp": ["scipy", "torch"], "qmc": ["scipy"], "cmaes": ["cmaes"]}


def check(spec: StudySpec) -> None:
    invalidate_caches()  # it may have been installed since the last refusal
    missing = [name for name in _PACKAGES.get(spec.method, []) if find_spec(name) is None]
    if missing:
        raise Refusal(
            f"method: {spec.method} needs {' and '.join(missing)} in the daemon's environment. "
            f"Install with: {shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}"
        )
