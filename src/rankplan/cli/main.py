"""The `rankplan` command. Each subcommand imports the planner only when it runs."""

from typing import Any

import click

from rankplan.cli import output
from rankplan.cli.approve import approve
from rankplan.cli.check import check
from rankplan.cli.discover import discover
from rankplan.cli.hosts import hosts
from rankplan.cli.plan import plan
from rankplan.cli.probe import probe
from rankplan.cli.repair import repair
from rankplan.cli.schema import schema
from rankplan.cli.where import where
from rankplan.errors import InputError

BAD_INPUT = 2
INTERRUPTED = 130


class _Commands(click.Group):
    """Keeps exit status 1 for a true "no"."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            output.complain(f"Error: {error}")
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            output.complain("Interrupted.")
            ctx.exit(INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[plan, discover, hosts, repair, where, probe, check, approve, schema],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="rankplan", message="rankplan %(version)s")
def main() -> None:
    """Split a large model over a GPU cluster, place every rank, and launch it that way.

    \b
    Example:
      rankplan plan --model llama-3.1-70b --cluster "2x dgx-h100" --serve
    """
