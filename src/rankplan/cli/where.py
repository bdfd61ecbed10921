"""`rankplan where`."""

import json

import click

from rankplan.cli import output


@click.command(short_help="Show a rank's host, GPU, NIC, switches and groups.")
@click.argument("plan", type=click.Path(readable=False))
@click.argument("rank", type=int)
@click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
def where(plan: str, rank: int, as_json: bool) -> None:
    """Show where RANK runs. PLAN is an output folder or its parallelism-plan.json.

    \b
    Example:
      rankplan where plan 137
    """
    from rankplan import api
    from rankplan.report.where import locate, where_lines

    found = locate(*api.read_placed(plan), rank)
    if as_json:
        output.show_json(json.dumps(found, ensure_ascii=False) + "\n")
    else:
        output.show((line, "plain") for line in where_lines(found))
