"""The `hpd` command."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import click
import msgspec
from click import Option

import hpd
from hpd.admin import control
from hpd.admin.service import Service, linger_advice, manager_fault
from hpd.daemon import config
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import HpdError, Refusal
from hpd.protocol.home import Home
from hpd.protocol.terminal_text import lines, one_line
from hpd.protocol.units import counted, format_size
from hpd.protocol.views import PoolView

_POOL_OPTIONS = [
    Option(["--gpus"], metavar="0,2", help="Manage only these, by index or UUID, or `none`."),
    Option(["--cpus"], type=click.IntRange(1), metavar="N", help="Cores to hand out."),
    Option(["--simulate-gpus"], metavar="4x24GiB", help="Simulate GPUs, to try hpd out."),
    Option(
        ["--share-busy-gpus/--no-share-busy-gpus"],
        default=None,
        help="Also use cards that others compute on.",
    ),
    Option(["--min-free-disk"], metavar="1GiB", help="With less, no trial starts."),
    Option(["--ray"], metavar="ADDRESS", help="Use every node of this Ray cluster."),
    Option(["--node-timeout"], metavar="60s", help="Give up on a node that is silent so long."),
    Option(
        ["--trust-network/--no-trust-network"],
        default=None,
        help="Use Ray without TLS, though trials' variables then cross the network in the clear.",
    ),
]
_FOREGROUND = Option(["--foreground"], is_flag=True, help="Stay attached, and log to stderr.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hpd.__version__, prog_name="hpd")
def cli() -> None:
    """The daemon that runs hyperparameter searches on this machine's GPUs.

    HPD_HOME names its folder (default ~/.local/state/hpd). Submit work with hpctl.

    \b
    Examples:
      hpd start
      hpd doctor
    """


@cli.command(params=[_FOREGROUND, *_POOL_OPTIONS])
def start(foreground: bool, **pool_options: Any) -> None:
    """Start the daemon, and print the pool that it found.

    Options overrule config.toml in the home. With the service installed, they are saved there.

    \b
    Examples:
      hpd start --gpus 0,2
      hpd start --simulate-gpus 2x24GiB
      hpd start --ray auto
    """
    home, given = Home.current(), Options(**pool_options)
    if foreground:
        _run(home, given, None)
        return
    options = _prepare(home, given)
    if pool := control.running_pool():
        if given.differ_from(pool.options):
            raise Refusal(
                f"A daemon with other options is already running for {home.path}. "
                "Run `hpd stop` first; its trials will run on."
            )
        if options.differ_from(pool.options):
            _note(f"its options are not those of {home.config}. For those: hpd stop && hpd start")
        _print_pool(pool, "is already running")
        return
    unit = Service(home)
    if unit.is_installed and (fault := manager_fault()):
        _note(f"starting without {unit.name}, as your systemd cannot be reached ({fault}).")
    elif unit.is_installed:
        _save(home, given)
        _print_pool(control.start_service(unit), f"started as {unit.name}")
        return
    pool, is_new = control.start(home, given, lambda say_ready: _run(home, given, say_ready))
    _print_pool(pool, "started" if is_new else "is already running")


@cli.command()
@click.option("--drain", is_flag=True, help="Start no more trials, and wait for those that run.")
@click.option("--kill", is_flag=True, help="End running trials. They run again at the next start.")
def stop(drain: bool, kill: bool) -> None:
    """Stop the daemon. Trials run on, and the next `hpd start` adopts them.

    \b
    Examples:
      hpd stop && hpd start
      hpd stop --drain
    """
    if drain and kill:
        raise Refusal("--drain waits for trials, and --kill ends them. Choose one.")
    home = Home.current()

    def show_count(running: int) -> None:
        trials = counted(running, "trial")
        click.echo(f"Waiting for {trials} to end. Ctrl-C calls it off.", err=True)

    try:
        with contextlib.ExitStack() as held:
            if drain:
                control.drain(home, held, show_count)
            remote = control.end_cluster_trials(held) if kill else None
            was_running = control.stop(home)
    except KeyboardInterrupt:
        click.echo("Called off. If the daemon is still running, trials start again.", err=True)
        sys.exit(128 + signal.SIGINT)
    click.echo("hpd stopped." if was_running else f"No daemon is running for {home.path}.")
    if kill and (ended := (remote.trials if remote else 0) + control.end_attempts(home)):
        click.echo(f"Ended {counted(ended, 'trial')}, to run again at the next `hpd start`.")
    elif not kill and not drain and (left := control.count_attempts(home)):
        click.echo(f"Still running: {counted(left, 'trial')}, which `hpd stop --kill` would end.")
    for node in remote.unreached if remote else ():
        click.echo(
            f"Node {node} was out of reach. Any trial there runs on until hpd next reaches it."
        )
    are_all_ended = remote is not None or (drain and was_running)
    if not are_all_ended and os.path.exists(home.roster):
        click.echo("Any trials on other nodes run on. --kill ends those only while hpd is on Ray.")


@cli.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
def doctor(as_json: bool) -> None:
    """Check the driver, the disk and the service. Exits with 1 on a fault.

    \b
    Examples:
      hpd doctor --json
    """
    from hpd.admin.doctor import examine

    findings = []
    for found in examine(Home.current()):
        findings.append(found)
        if not as_json:
            click.echo(f"{found.status:<6} {found.check:<9} {one_line(found.text)}")
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(findings), indent=2))
    sys.exit(int(any(found.status == "fault" for found in findings)))


@cli.group()
def service() -> None:
    """Have systemd keep the daemon running.

    \b
    Examples:
      hpd service install --gpus 0,1
    """


@service.command(params=[*_POOL_OPTIONS])
def install(**pool_options: Any) -> None:
    """Install, enable and start the user unit. Running trials are spared.

    The options, and those of a daemon that is running, are kept in config.toml.

    \b
    Examples:
      hpd service install --gpus 0,1
    """
    home, given = Home.current(), Options(**pool_options)
    if fault := manager_fault():
        raise Refusal(
            f"Your systemd cannot be reached ({fault}). Log in directly rather than through su or "
            "a container, or do without the service: hpd start"
        )
    stored, unit = _prepare(home, Options()), Service(home)
    config.check(given)
    with contextlib.suppress(Refusal):  # it may be of another version
        if (pool := control.running_pool()) and not unit.is_installed:
            given = given.over(pool.options)
    options, visible = given.over(stored), os.environ.get("CUDA_VISIBLE_DEVICES")
    if options.gpus is None and not options.simulate_gpus and visible is not None:
        given = given.over(Options(gpus=visible or "none"))  # the service will not have it
    _save(home, given)
    unit.install()
    click.echo(one_line(f"Installed and enabled {unit.file}"))
    control.stop(home)
    _print_pool(control.start_service(unit), f"started as {unit.name}")
    if advice := linger_advice():
        _note(advice)


@service.command()
def uninstall() -> None:
    """Stop the service and remove its unit. Trials run on, and studies are kept.

    \b
    Examples:
      hpd service uninstall
    """
    home = Home.current()
    unit = Service(home)
    if unit.is_installed:
        unit.uninstall()
        click.echo(one_line(f"Removed {unit.file}. `hpd start` now runs the daemon directly."))
    else:
        click.echo(one_line(f"No service is installed for {home.path}."))


def main() -> None:
    try:
        cli(prog_name="hpd")
    except HpdError as error:
        click.echo(f"hpd: {lines(str(error))}", err=True)
        sys.exit(error.exit_status)


def _prepare(home: Home, given: Options) -> Options:
    config.check(given)
    if note := control.make_home(home):
        _note(note)
    options = given.over(config.load(home))
    if options.ray and find_spec("ray") is None:
        raise Refusal(
            '--ray needs Ray. In a clone of hpd: pip install ".[ray]", here and on every node.'
        )
    return options


def _save(home: Home, given: Options) -> None:
    if given.differ_from(stored := config.load(home)):
        control.check_cards(given.over(stored))
        config.save(home, given)
        _note(f"{' '.join(given.words())} saved in {home.config}")


def _run(home: Home, given: Options, say_ready: Callable[[], None] | None) -> None:
    """Runs the daemon in this process. In the background, `say_ready` lets `hpd start` return."""
    from hpd.daemon import logging_setup
    from hpd.daemon import main as daemon
    from hpd.daemon.sd_notify import Notifier

    notifier = Notifier()

    def on_ready(pool: PoolView) -> None:
        with contextlib.suppress(OSError):  # the disk may be full
            _print_pool(pool, "started")
        if say_ready:
            say_ready()

    try:
        options = _prepare(home, given)
        if given.gpus:  # a card in config.toml may have gone since, and must not keep the rest idle
            control.check_cards(options)
        logging_setup.set_up(home, detached=say_ready is not None)
        daemon.run(home, options, notifier, on_ready)
    except Refusal as refusal:
        notifier.status(str(refusal))
        if logging_setup.is_journal():
            click.echo(f"<3>{one_line(str(refusal))}", err=True)
            sys.exit(refusal.exit_status)
        raise


def _note(text: str) -> None:
    click.echo(f"note: {one_line(text)}", err=True)


def _print_pool(pool: PoolView, verb: str) -> None:
    text = [f"hpd {pool.version} {verb} (pid {pool.pid}, home {pool.home})"]
    for node in pool.nodes:
        size = f"{counted(node.cpus, 'core')}, {format_size(node.memory)} of RAM"
        indent = "    " if pool.options.ray else "  "
        if pool.options.ray or len(pool.nodes) > 1:
            size = ", ".join(filter(None, [size if node.memory else "", node.fault]))
            size = f"node {node.name}: {size}"
        text.append(f"  {size}")
        for card in (card for card in pool.cards if card.node == node.name):
            fault = f" (unusable: {card.fault})" if card.fault else ""
            text.append(f"{indent}GPU {card.index}: {card.name}, {format_size(card.total)}{fault}")
    if pool.cluster_fault:
        text.append(f"  {pool.cluster_fault}.")
    if not pool.cards:
        text.append(f"  {pool.without_cards}")
    if pool.disk_fault:
        text.append(f"  For now, {pool.disk_fault}.")
    click.echo("\n".join(map(one_line, text)))
