"""`rankplan init`."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from rankplan.cli import options, output
from rankplan.cli.progress import Progress
from rankplan.errors import InputError


@click.command(short_help="Write a commented job file to start from.")
@click.argument("file", required=False, default="-", type=options.PATH)
@options.job_flags
def init(file: str, **flags: Any) -> None:
    """Write a commented job to FILE, or to standard output. It never overwrites a file.

    By default the job serves llama-3.1-70b, on enough DGX nodes for the model.

    \b
    Examples:
      rankplan init > serve.yaml
      rankplan init --train --model qwen3-8b --cluster "4x aws-p5" qwen.yaml
    """
    if not file:
        raise InputError("the file name is empty", remedy="Check for an unset shell variable.")
    with Progress("reading the model and the cluster"):
        text = _starter(flags, Path(file).parent)
    if file == "-":
        output.show_text(text)
    else:
        _write_new(file, text)
        output.complain(f"Wrote {file}. Next: `rankplan plan {shlex.quote(file)}`", whole=file)


def _starter(flags: dict[str, Any], folder: Path) -> str:
    """The flags are read as `plan` reads them, so that a slip shows now."""
    from rankplan.readers.job import read_job
    from rankplan.readers.models import resolve_model
    from rankplan.report.starter import USUAL_MODEL, roomy_preset, starter_job

    model, base, serves = flags["model"], flags["cluster"], not flags["train"]
    if model is None:
        model = USUAL_MODEL
    if base is None:
        base = roomy_preset(resolve_model(model, Path())[0], serves=serves)
    whole = {"model": model, "cluster": base, "serve": flags["serve"] or serves}
    job = options.job_of(flags | whole)
    hardware = read_job({}, job).hardware
    node = job["cluster"] if isinstance(job["cluster"], dict) else {}
    cluster = node | {"base": _seen_from(folder, base)}
    return starter_job(_seen_from(folder, model), cluster, hardware, serves=serves)


def _seen_from(folder: Path, name: str) -> str:
    """A flag's path starts at the working folder, and a job's at the job's file."""
    is_path = any(map(os.path.isfile, (name, f"{name}/config.json")))
    if folder == Path() or Path(name).is_absolute() or not is_path:
        return name
    # Only the folder is resolved: a config in the hub's cache is a link, known by where it lies.
    path = Path(name).parent.resolve() / Path(name).name
    return os.path.relpath(path, folder.resolve())


def _write_new(file: str, text: str) -> None:
    try:
        with Path(file).open("x", encoding="utf-8") as new:
            new.write(text)
    except FileExistsError:
        raise InputError("exists already", file=file, remedy="Choose another name.") from None
    except OSError as error:
        remedy = "Check that its folder exists and may be written."
        raise InputError(f"cannot be written: {error.strerror}", file=file, remedy=remedy) from None
