"""One rank's part in a probe, from the rendezvous to the result."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.spec.probe import Probe
from rankplan.verify.probe import process
from rankplan.verify.probe.planned import Planned
from rankplan.verify.probe.runner import Runner
from rankplan.verify.probe.survey import survey
from rankplan.verify.probe.trials import Bench, ranks_by_host


def run_probe(
    planned: Planned, max_bytes: int, limit_s: float, complain: Callable[[str], None]
) -> Probe | None:
    """The result on rank 0, and None elsewhere. The process ends within `limit_s`."""
    os.environ.update(process.rendezvous(os.environ))
    here, world = process.seen_here(os.environ), int(os.environ["WORLD_SIZE"])
    if planned.ranks not in (None, world):
        problem = f"{world} ranks were started, but the plan has {planned.ranks}"
        raise InputError(problem, remedy="Start as many, or leave the plan out.")
    started, stage = time.monotonic(), "starting"

    def say(text: str) -> None:
        nonlocal stage
        stage = text
        if here.rank == 0:
            complain(f"[{time.monotonic() - started:5.1f} s] {text}")

    def stopped(cause: str, remedy: str) -> InputError:
        problem = f'rank {here.rank} on {here.host} stopped at "{stage}": {cause}'
        return InputError(problem, remedy=remedy)

    late = f"the time limit of {limit_s:g} s has passed"
    advice = "Look for a rank that is dead or cut off, or raise --time-limit."
    process.end_after(limit_s, lambda: complain(f"Error: {stopped(late, advice)}"))
    try:
        runner = Runner(here)
        say(f"waiting for {world} ranks")
        # torch's own limit comes later, as on NCCL it aborts without a word of ours.
        ranks = [replace(each, host=planned.name(each.host)) for each in runner.join(limit_s + 10)]
        hosts = ranks_by_host(ranks)
        bench = Bench(measure=runner.measure, ranks_of=hosts, max_bytes=max_bytes, say=say)
        probe = survey(bench, runner.backend, ranks, planned)
        runner.leave()
    except (RuntimeError, ValueError, OSError) as error:  # what torch raises
        cause = str(error).strip().partition("\n")[0]
        raise stopped(cause, "Look for a rank that is dead or cut off.") from error
    return probe if here.rank == 0 else None
