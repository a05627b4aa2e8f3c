"""The `hpd` command."""

import contextlib
import logging
import os
import sys
from typing import Any

import click

import hpd
from hpd.daemon import control
from hpd.daemon.options import Options
from hpd.protocol.errors import HpdError, Refusal
from hpd.protocol.home import Home
from hpd.protocol.text import lines, one_line
from hpd.protocol.units import counted, format_size
from hpd.protocol.views import PoolView


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hpd.__version__, prog_name="hpd")
def cli() -> None:
    """The daemon that runs hyperparameter searches on this machine's GPUs.

    HPD_HOME names its folder (default ~/.local/state/hpd). Submit work with hpctl.
    """


@cli.command()
@click.option("--foreground", is_flag=True, help="Stay attached, and log to stderr.")
@click.option("--gpus", metavar="0,2", help="Manage only these, by index or UUID, or `none`.")
@click.option("--cpus", type=click.IntRange(1, 2**20), metavar="N", help="Cores to hand out.")
@click.option("--simulate-gpus", metavar="4x24GiB", help="Pretend cards, to try hpd without any.")
@click.option("--share-busy-gpus", is_flag=True, help="Also use cards that others compute on.")
@click.option("--ready-fd", type=int, hidden=True)
def start(foreground: bool, ready_fd: int | None, **pool_options: Any) -> None:
    """Start the daemon, and print the pool that it found."""
    home, options = Home.current(), Options(**pool_options)
    control.make_home(home)
    if foreground:
        _run(home, options, ready_fd)
        return
    pool, is_new = control.start(home, options)
    if not is_new and options.words() not in ([], pool.options):
        raise Refusal(
            f"A daemon with other options is already running for {home.path}. "
            "Run `hpd stop` first; its trials will run on."
        )
    click.echo(_describe(pool, "started" if is_new else "is already running"))


@cli.command()
def stop() -> None:
    """Stop the daemon. Trials run on, and the next `hpd start` adopts them."""
    home = Home.current()
    click.echo("hpd stopped." if control.stop(home) else f"No daemon is running for {home.path}.")


def main() -> None:
    try:
        cli(prog_name="hpd")
    except HpdError as error:
        click.echo(f"hpd: {lines(str(error))}", err=True)
        sys.exit(error.exit_status)


def _run(home: Home, options: Options, ready_fd: int | None) -> None:
    from hpd.daemon import main as daemon

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    def on_ready(pool: PoolView) -> None:
        click.echo(_describe(pool, "started"))
        if ready_fd is not None:
            _tell_starter(ready_fd, "ready")

    try:
        daemon.run(home, options, on_ready)
    except Refusal as refusal:
        if ready_fd is None:
            raise
        _tell_starter(ready_fd, str(refusal))
        sys.exit(control.TAKEN if isinstance(refusal, daemon.AlreadyRunning) else 2)


def _tell_starter(fd: int, text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # it was interrupted
        os.write(fd, text.encode(errors="replace"))
    os.close(fd)


def _describe(pool: PoolView, verb: str) -> str:
    text = [
        f"hpd {pool.version} {verb} (pid {pool.pid}, home {pool.home})",
        f"  {counted(pool.cpus, 'core')}, {format_size(pool.memory)} of RAM",
    ]
    for card in pool.cards:
        fault = f" (unusable: {card.fault})" if card.fault else ""
        text.append(f"  GPU {card.index}: {card.name}, {format_size(card.total)}{fault}")
    if not pool.cards:
        text.append(f"  {pool.without_cards}")
    return "\n".join(map(one_line, text))
