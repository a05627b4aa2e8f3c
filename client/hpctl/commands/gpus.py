"""`hpctl gpus` lists the cards and who holds them."""

import click

from hpctl import queries
from hpctl.terminal.output import json_option, print_json, print_table, remark, say
from hpd.protocol.units import format_size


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
    if as_json:
        print_json(pool.cards)
    elif not pool.cards:
        say(pool.without_cards)
    else:
        print_table(
            [
                "NODE",
                "GPU",
                "NAME",
                "TOTAL",
                "LEASED",
                "FOREIGN",
                "FREE",
                "BUSY",
                "TEMP",
                "TRIALS",
                "FAULT",
            ],
            (
                [
                    card.node if len(pool.nodes) > 1 else None,
                    card.index,
                    card.name,
                    *map(format_size, (card.total, card.leased, card.foreign, card.free)),
                    None if card.utilization is None else f"{card.utilization}%",
                    None if card.temperature is None else f"{card.temperature}C",
                    ", ".join(card.trials),
                    card.fault,
                ]
                for card in pool.cards
            ),
        )
    for node in pool.nodes if pool.options.get("ray") or len(pool.nodes) > 1 else ():
        if node.fault:
            remark(f"node {node.name}: {node.fault}")
    if pool.cluster_fault:
        remark(pool.cluster_fault)
