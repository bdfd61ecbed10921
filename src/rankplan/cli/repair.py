"""`rankplan repair`."""

from pathlib import Path

import click

from rankplan.cli import output
from rankplan.cli.plan import announce_kept, files_written
from rankplan.errors import InputError

NOT_RESTORED = 1


@click.command(short_help="Place a plan again after nodes are lost.")
@click.argument("plan", type=click.Path(readable=False))
@click.option("--lost", metavar="NODES", required=True, multiple=True, help="A hostlist.")
@click.option(
    "--out",
    metavar="DIR",
    required=True,
    type=click.Path(readable=False),
    help="Where the new plan goes.",
)
@click.option("--json", "as_json", is_flag=True, help="Print what changed as JSON, alone.")
def repair(plan: str, lost: tuple[str, ...], out: str, as_json: bool) -> None:
    """Move the ranks of lost nodes to spares, and write the new plan.

    PLAN is an output folder or its parallelism-plan.json. The exit status is 0 when the job
    keeps its size, 1 when it cannot (a plan with a smaller DP is written if one passes), and 2
    on bad input.

    \b
    Example:
      rankplan repair plan --lost "gpu[017,042]" --out plan-2
    """
    if not out:
        raise InputError("is empty", place="--out", remedy="Name a folder, or `.` for this one.")

    import msgspec

    from rankplan import api
    from rankplan.report.repair import repair_lines

    done, outcome = api.repair_plan(plan, ",".join(lost))
    written = [("No plan was written.", "plain")]
    if outcome:
        paths = announce_kept(api.write_outcome(outcome, out))
        written = list(files_written(Path(out), paths))
    if as_json:
        output.show_json(msgspec.json.format(msgspec.json.encode(done)).decode() + "\n")
    else:
        output.show([*repair_lines(done, output.columns()), *written])
    if done.status in ("smaller", "impossible"):
        raise click.exceptions.Exit(NOT_RESTORED)
