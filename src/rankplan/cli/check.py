"""`rankplan check`."""

import click

from rankplan.cli import options, output
from rankplan.cli.progress import Progress

FAULT_FOUND = 1


@click.command(short_help="Judge a layout, script, hostfile or log without running it.")
@click.argument("job", type=options.PATH)
@click.argument("file", type=options.PATH)
@options.json_flag()
def check(job: str, file: str, as_json: bool) -> None:
    """Judge FILE against JOB, which is a job file or a plan. Exits 1 on a fault.

    FILE is a layout (YAML, or a framework's command or config), a launch script, a hostfile,
    the output of `rankplan probe`, or a log written with NCCL_DEBUG=INFO.

    \b
    Example:
      rankplan check job.yaml plan/launch/train.sbatch
    """
    with Progress("judging the file against the job's plan", [job, file]):
        from rankplan import api
        from rankplan.report.findings import findings_json, findings_lines

        findings = api.check_file(job, file)
    if as_json:
        output.show_text(findings_json(findings))
    else:
        output.show(findings_lines(findings, output.columns()))
    if any(each.severity == "fault" for each in findings):
        raise click.exceptions.Exit(FAULT_FOUND)
