"""`hpctl gpus` lists the cards and who holds them."""

import click

from hpctl import queries
from hpctl.terminal.output import json_option, print_json, print_table, remark, say
from hpd.protocol.units import format_size
from hpd.protocol.views import CardView


@click.command()
@json_option
def gpus(as_json: bool) -> None:
    """Show the cards, and who holds them.

    \b
    Examples:
      hpctl gpus
      hpctl gpus --json | jq '.[].free'
    """
    pool = queries.pool()
    has_nodes = len(pool.nodes) > 1
    if as_json:
        print_json(pool.cards)
    elif not pool.cards:
        say(pool.without_cards)
    else:
        header = ["NODE", "GPU", "NAME", "TOTAL", "LEASED", "FOREIGN", "FREE", "BUSY", "TEMP"]
        print_table([*header, "TRIALS", "FAULT"], (_row(x, has_nodes) for x in pool.cards))
    for node in pool.nodes if pool.options.ray or has_nodes else ():
        if node.fault:
            remark(f"node {node.name}: {node.fault}")
    if pool.cluster_fault:
        remark(pool.cluster_fault)


def _row(card: CardView, has_nodes: bool) -> list[object]:
    sizes = map(format_size, (card.total, card.leased, card.foreign, card.free))
    busy = None if card.utilization is None else f"{card.utilization}%"
    temperature = None if card.temperature is None else f"{card.temperature}C"
    place = [card.node if has_nodes else None, card.index]
    return [*place, card.name, *sizes, busy, temperature, ", ".join(card.trials), card.fault]
