"""`rankplan list`."""

import click

from rankplan.cli import options, output

_KINDS = ("models", "gpus", "systems")


@click.command("list", short_help="Show the built-in models, GPUs and systems.")
@click.argument("kind", type=click.Choice(_KINDS, case_sensitive=False), required=False)
@options.json_flag("Print JSON, with more figures and their sources.")
def list_builtins(kind: str | None, as_json: bool) -> None:
    """Show the models, GPUs and systems that a job can name, or only those of one kind.

    \b
    Examples:
      rankplan list models
      rankplan list gpus --json
    """
    from rankplan.readers.models import builtin_models
    from rankplan.readers.models.citations import builtin_citations
    from rankplan.report import builtins

    rows = {
        "models": lambda: builtins.model_rows(builtin_models(), builtin_citations()),
        "gpus": builtins.gpu_rows,
        "systems": builtins.system_rows,
    }
    found = {each: rows[each]() for each in ([kind] if kind else _KINDS)}
    if as_json:
        output.show_json(found)
    else:
        output.show(builtins.builtin_lines(found))
