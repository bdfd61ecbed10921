"""Each framework's command line for a layout. One module a framework."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from rankplan.launch.frameworks import megatron, vllm
from rankplan.launch.program import Replica, TrainingRun
from rankplan.spec.job import EngineName, FrameworkName, Launch, Serving, Training
from rankplan.spec.model import Model
from rankplan.spec.plan import Outcome

Workload = TypeVar("Workload")
Run = TypeVar("Run")


class Framework(NamedTuple, Generic[Workload, Run]):
    check: Callable[[Model, Workload, Launch], None]
    describe: Callable[[Outcome, Workload, Launch], Run]


TRAINERS: dict[FrameworkName, Framework[Training, TrainingRun]] = {
    "megatron": Framework(megatron.check, megatron.describe),
}
ENGINES: dict[EngineName, Framework[Serving, tuple[Replica, ...]]] = {
    "vllm": Framework(vllm.check, vllm.describe),
}
