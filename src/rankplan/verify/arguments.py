"""Names a file that was given to `check` in the wrong place, and says what to run."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from rankplan.errors import InputError
from rankplan.readers.text import read_text, unwrap_paste
from rankplan.readers.topology.formats import format_of
from rankplan.verify import layouts, ranks, scripts
from rankplan.verify.manifests import is_manifest

_JOB_OR_PLAN = r"""(?m)(?:^ {0,4}|[{,] ?)["']?(?:model|cluster|serve|train|candidates)["']? *:"""
_PLAN_KIND = r'"kind": *"(?:serve|train)"'
_CLUSTER = "describes a cluster"


def _what(path: str) -> str | None:
    """None for a job or a plan, however damaged, and for what cannot be told."""
    with suppress(InputError, OSError, ValueError):
        text = unwrap_paste(read_text(Path(path))) if Path(path).is_file() else ""
        if is_manifest(text):
            return "is a Kubernetes manifest"
        if not text.strip() or re.search(_JOB_OR_PLAN, text) or re.search(_PLAN_KIND, text):
            return None
        kinds = (("a launch script", scripts), ("a layout", layouts), ("a list of ranks", ranks))
        with suppress(InputError):
            format_of(text, path)
            return _CLUSTER
        return next((f"is {name}" for name, kind in kinds if kind.recognises(text)), None)
    return None


def _first_plan(cluster: str, file: str) -> str:
    return (
        f"Make a plan with `rankplan plan --model MODEL --cluster {cluster} --train` (or --serve), "
        f"and run `rankplan check plan {file}`."
    )


def misplaced(job: str, file: str | None) -> InputError | None:
    """Why these are not a job and a file to judge, where that can be told."""
    what, first, second = _what(job), shlex.quote(job), shlex.quote(file) if file else "FILE"
    if what is None:
        return None
    other = _what(file) if file else None
    if what == _CLUSTER:
        remedy = _first_plan(first, second)
    elif file and other is None:
        remedy = f"The job comes first: `rankplan check {second} {first}`."
    else:
        remedy = _first_plan(second if other == _CLUSTER else "CLUSTER", first)
    return InputError(f"{what}, and is no job or plan to judge against", file=job, remedy=remedy)


def lone(path: str) -> InputError:
    """For a command with one argument."""
    remedy = (
        f"Add a manifest, script, layout or hostfile: `rankplan check {shlex.quote(path)} FILE`."
    )
    return misplaced(path, None) or InputError("there is no FILE to judge", remedy=remedy)
