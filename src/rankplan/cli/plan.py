"""`rankplan plan`."""

import gc
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from rankplan.cli import output
from rankplan.errors import InputError

NOTHING_PASSES = 1

_EXAMPLE = 'rankplan plan --model llama-3.1-70b --cluster "2x dgx-h100" --serve'


@click.command(short_help="Select a layout, place every rank, and write the plan.")
@click.argument("job", required=False, type=click.Path(readable=False))
@click.option(
    "--out",
    metavar="DIR",
    default="plan",
    type=click.Path(readable=False),
    help="Where the files go.  [default: ./plan]",
)
@click.option(
    "--layout",
    metavar="KEY=VALUE,...",
    multiple=True,
    help="Pin part of the layout: tp, cp, pp, dp, ep, expert_tp and, for training, "
    "virtual_stages, micro_batch, zero, recompute, sequence_parallel, hybrid_sharding.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan's JSON and nothing else.")
@click.option("--model", metavar="M", help="A config.json or its folder, built-in name or hub id.")
@click.option("--cluster", metavar="C", help='A preset such as "2x dgx-h100", or a cluster file.')
@click.option("--serve", is_flag=True, help="Plan for serving.")
@click.option("--train", is_flag=True, help="Plan for training.")
def plan(job: str | None, out: str, as_json: bool, **flags: Any) -> None:
    """Search the layouts of JOB (YAML or JSON), select one, place every rank, and write the plan.

    Flags stand in for a job file, or override it. The exit status is 0 when a layout is
    selected, 1 when nothing passes (the files are still written), and 2 on bad input.

    \b
    Examples:
      rankplan plan --model llama-3.1-70b --cluster "2x dgx-h100" --serve
      rankplan plan job.yaml --layout tp=8,pp=2 --out plans/tp8
      rankplan plan moe.yaml --layout ep=8,expert_tp=2
    """
    overrides = _overrides(**flags)
    if job is None:
        _require_whole_job(overrides)
    if not out:  # an unset shell variable, more likely than a wish for the working folder
        raise InputError("is empty", place="--out", remedy="Name a folder, or `.` for this one.")

    if gc.isenabled():  # the values hold no cycles, and a large plan makes millions of them
        gc.disable()
        click.get_current_context().call_on_close(gc.enable)
    from rankplan import api, report

    source = "/dev/stdin" if job == "-" else job
    outcome = api.plan_outcome({} if source is None else source, overrides)
    paths = announce_kept(api.write_outcome(outcome, Path(out)))
    if as_json:
        output.show_json(report.plan_json(outcome.record))
    else:
        lines = report.summary(outcome, output.columns())
        output.show([*((line.text, line.tone) for line in lines), *files_written(Path(out), paths)])
    if outcome.record.selected is None:
        raise click.exceptions.Exit(NOTHING_PASSES)


def _overrides(
    layout: Sequence[str], model: str | None, cluster: str | None, serve: bool, train: bool
) -> dict[str, Any]:
    """The flags as part of a job. The job's reader checks the keys and values."""
    if serve and train:
        raise InputError("--serve and --train exclude each other", remedy="Give one of them.")
    given = {
        "model": model,
        "cluster": cluster,
        "serve": {} if serve else None,
        "train": {} if train else None,
        "layout": _pins(",".join(layout)) if layout else None,
    }
    return {key: value for key, value in given.items() if value is not None}


def _pins(text: str) -> dict[str, object]:
    pins: dict[str, object] = {}
    remedy = "Give each key once, as in --layout tp=8,pp=2."
    for pair in text.split(","):
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise InputError(f"{pair!r} is not KEY=VALUE", place="--layout", remedy=remedy)
        if key in pins:
            raise InputError(f"{key!r} is repeated", place="--layout", remedy=remedy)
        is_number = re.fullmatch(r"-?[0-9]{1,30}", value)
        pins[key] = int(value) if is_number else {"true": True, "false": False}.get(value, value)
    return pins


def _require_whole_job(overrides: dict[str, Any]) -> None:
    missing = [f"--{key}" for key in ("model", "cluster") if key not in overrides]
    if not overrides.keys() & {"serve", "train"}:
        missing.append("one of --serve and --train")
    if missing:
        raise InputError(
            f"with no job file, the command also needs {', '.join(missing)}",
            remedy=f"Name a job file, or give all three, as in: {_EXAMPLE}",
        )


def announce_kept(paths: Sequence[Path]) -> list[Path]:
    """Say where the user's own files went, and return the plan's."""
    from rankplan.folder import KEPT_SUFFIX

    for path in paths:
        if path.suffix == KEPT_SUFFIX:
            output.complain(f"Note: a file of yours was in the plan's way, and is now {path}.")
    return [path for path in paths if path.suffix != KEPT_SUFFIX]


def files_written(folder: Path, paths: Sequence[Path]) -> Iterator[tuple[str, str]]:
    from rankplan.report.words import printable

    names = [path.relative_to(folder).as_posix() for path in paths]
    if len(launch := [name for name in names if name.startswith("launch/")]) > 3:
        names = [name for name in names if name not in launch] + [
            f"launch/ ({len(launch):,} files)"
        ]
    text = printable(f"Wrote {folder}/: {', '.join(names)}")
    wrapped = textwrap.wrap(
        text,
        output.columns(),
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return ((line, "plain") for line in wrapped)
