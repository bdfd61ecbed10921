"""`rankplan schema`."""

import click

from rankplan.cli import output


@click.command(short_help="Print the JSON Schema of the job file or of the plan.")
@click.argument("kind", type=click.Choice(["job", "plan"]))
def schema(kind: str) -> None:
    """Print the JSON Schema of the job file, or of parallelism-plan.json.

    \b
    Example:
      rankplan schema job > job.schema.json
    """
    from rankplan.readers.job_file import job_schema
    from rankplan.report import plan_schema

    output.show_json(job_schema() if kind == "job" else plan_schema())
