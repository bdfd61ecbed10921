"""Each framework's command line for a layout. One module a framework."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from rankplan.launch.frameworks import deepspeed, fsdp, megatron, sglang, torchtitan, vllm
from rankplan.launch.program import Replica, TrainingRun
from rankplan.spec.job import EngineName, FrameworkName, Job, Launch, Serving, Training
from rankplan.spec.model import Model
from rankplan.spec.plan import Outcome

Workload = TypeVar("Workload")
Run = TypeVar("Run")


class Framework(NamedTuple, Generic[Workload, Run]):
    check: Callable[[Model, Workload, Launch], None]
    describe: Callable[[Outcome, Workload, Launch], Run]


TRAINERS: dict[FrameworkName, Framework[Training, TrainingRun]] = {
    "megatron": Framework(megatron.check, megatron.describe),
    "torchtitan": Framework(torchtitan.check, torchtitan.describe),
    "deepspeed": Framework(deepspeed.check, deepspeed.describe),
    "fsdp": Framework(fsdp.check, fsdp.describe),
}
ENGINES: dict[EngineName, Framework[Serving, tuple[Replica, ...]]] = {
    "vllm": Framework(vllm.check, vllm.describe),
    "sglang": Framework(sglang.check, sglang.describe),
}
_ENTRY_POINTS: dict[FrameworkName, tuple[str, ...]] = {
    "megatron": megatron.ENTRY_POINT,
    "torchtitan": torchtitan.ENTRY_POINT,
}


def with_entry_point(job: Job) -> Job:
    """A training job that names no command gets its framework's usual one, if there is one."""
    if job.launch is None or job.launch.command or not isinstance(job.workload, Training):
        return job
    command = _ENTRY_POINTS.get(job.workload.framework, ())
    return replace(job, launch=replace(job.launch, command=command))
