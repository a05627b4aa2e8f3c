"""Tries hpd under a real systemd in an emulated Debian machine, and cuts that machine's power."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

from tests.vm import host, image, power, service
from tests.vm.machine import GuestIsGone, Machine
from tests.vm.user import User

_SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        service.install,  # first, since it needs a machine without the service
        service.stop_start,
        service.restart,
        service.journal,
        service.kill,
        service.watchdog,
        service.oom,
        service.uninstall,
        service.reboot,
        power.cut_after_submit,
        power.cut_while_stopped,
        power.cuts,
        power.control,
        service.damaged,
    )
}


def main():
    options = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that qemu is ended too
    sys.stdout.reconfigure(line_buffering=True)
    began = time.monotonic()
    host.require("qemu-system-x86_64", "qemu-img")
    cache = options.cache.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    base = image.base_image(cache, options.suite, options.mirror)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=cache))
    wheel = image.build_wheel(folder)

    scenarios = _SCENARIOS | {"cuts": partial(power.cuts, seed=options.seed, count=options.cuts)}
    chosen = [name for name in scenarios if name in (options.scenarios or scenarios)]
    failed = _run_all({name: scenarios[name] for name in chosen}, base, wheel, folder)
    print(
        f"{len(chosen) - len(failed)} of {len(chosen)} passed in {time.monotonic() - began:.0f} s"
    )
    if failed:
        print(f"Failed: {' '.join(failed)}. Their consoles, journals and disks are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


def _run_all(scenarios, base, wheel, folder):
    """They share a machine until one fails. The next then gets a new one."""
    user, failed = None, []
    with contextlib.ExitStack() as machines:
        for name, scenario in scenarios.items():
            print(f"{name}: {_SCENARIOS[name].__doc__}")
            began, is_new = time.monotonic(), user is None
            if is_new:
                (place := folder / f"machine-{len(failed)}").mkdir()
                user = User(Machine(base, place))
                machines.callback(user.machine.cut_power)
            try:
                if is_new:
                    _prepare(user, wheel, with_service=scenario is not service.install)
                scenario(user)
            except Exception:
                traceback.print_exc(file=sys.stdout)
                print(f"  FAILED after {time.monotonic() - began:.0f} s")
                _keep_journal(user, folder / f"{name}.journal")
                machines.close()
                user = None
                failed.append(name)
            else:
                print(f"  passed in {time.monotonic() - began:.0f} s")
    return failed


def _prepare(user, wheel, with_service):
    user.machine.boot()
    versions = user.run("uname -sr; systemctl --version | head -1; python --version").stdout
    print(f"  a new machine: {', '.join(versions.splitlines())}")
    user.install_wheel(wheel)
    if with_service:
        user.install_service()


def _keep_journal(user, path):
    with contextlib.suppress(GuestIsGone, OSError, AssertionError):
        path.write_text(user.machine.run("journalctl -o short-precise; ps -ef; sync").stdout)


def _parse():
    listing = "\n".join(f"  {name:18} {each.__doc__}" for name, each in _SCENARIOS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/vm-check",
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hpd-vm-check")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="by default, all")
    parser.add_argument("--seed", type=int, default=0, help="of the search and of the cuts")
    parser.add_argument("--cuts", type=int, default=5, help="how many hit the search (default 5)")
    parser.add_argument("--cache", type=Path, default=cache, help=f"for the disk (default {cache})")
    parser.add_argument("--suite", default="bookworm", help="Debian's release (default bookworm)")
    parser.add_argument("--mirror", metavar="URL", help="of Debian; by default, the one apt uses")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(_SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}. --help lists them")
    if options.cuts < 1:
        parser.error("--cuts must be at least 1")
    return options


if __name__ == "__main__":
    try:
        sys.exit(main())
    except host.CannotRun as error:
        print(f"vm-check: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
