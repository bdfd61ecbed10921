"""`serve.load_tests`, with each file read and the layout of each run made whole."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.readers.job_file import LoadTestSection, ServedLayout
from rankplan.readers.load_tests import read_load_tests
from rankplan.readers.text import NO_SUCH_FILE
from rankplan.spec.job import Job, Serving
from rankplan.spec.load_test import LoadTest


def with_load_tests(
    job: Job, serving: Serving, entries: Sequence[str | LoadTestSection], folder: Path
) -> Job:
    tests = []
    for at, entry in enumerate(entries):
        place = f"serve.load_tests.{at}"
        section = LoadTestSection(file=entry) if isinstance(entry, str) else entry
        try:
            runs = read_load_tests(folder / section.file)
        except InputError as error:
            if error.problem != NO_SUCH_FILE:
                raise
            remedy = "Correct the path; in a job file it is relative to that file."
            raise InputError(f"there is no file {error.file}", place=place, remedy=remedy) from None
        tests += [_laid_out(run, section.layout, job, serving, place) for run in runs]
    return replace(job, workload=replace(serving, load_tests=tuple(tests)))


def _laid_out(
    test: LoadTest, given: ServedLayout | None, job: Job, serving: Serving, place: str
) -> LoadTest:
    if test.layout_recorded:
        for axis in ("tp", "cp", "pp") if given else ():
            if (said := getattr(given, axis)) not in (None, recorded := getattr(test, axis)):
                raise InputError(
                    f"{said} contradicts the {axis.upper()} {recorded} that {test.name} records",
                    place=f"{place}.layout.{axis}",
                    remedy="Remove the layout, or cite the right file.",
                )
        # Behind a router, the file describes only the server that answered.
        return replace(test, replicas=(given and given.dp) or test.replicas)
    pins = job.pins
    if given is None and pins.tp is None:
        raise InputError(
            f"{test.name} does not record its layout, and the job pins no TP",
            place=place,
            remedy="Write the entry as {file: ..., layout: {tp: 2, pp: 2}}, as it ran.",
        )
    stated = given or pins
    tp, cp, pp = stated.tp or 1, stated.cp or 1, stated.pp or 1
    if (test.tp or tp, test.pp or pp) != (tp, pp):
        raise InputError(
            f"the degrees noted in {test.name} are not TP {tp} and PP {pp}",
            place=place,
            remedy="Correct the layout, or cite the right file.",
        )
    replicas = stated.dp or pins.dp
    if replicas is None and serving.requests_per_s:
        raise InputError(
            f"{test.name} does not record how many replicas it loaded, and sizing needs that",
            place=place,
            remedy="Give the entry a layout with dp.",
        )
    most = max((serving.gpus or job.hardware.free_gpus) // (tp * cp * pp), 1)
    return replace(test, tp=tp, cp=cp, pp=pp, replicas=replicas or most)
