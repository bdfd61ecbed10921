"""The files that start a framework's programs on their hosts. One module a launcher."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from rankplan.launch.launchers import slurm, ssh
from rankplan.launch.program import Replica, TrainingRun
from rankplan.spec.job import Launch, LauncherName

Run = TypeVar("Run")


class Launcher(NamedTuple, Generic[Run]):
    write: Callable[[Run, Launch], dict[str, str]]
    check: Callable[[Launch], None] = lambda launch: None


TRAINING_LAUNCHERS: dict[LauncherName, Launcher[TrainingRun]] = {
    "slurm": Launcher(slurm.write, slurm.check),
}
SERVING_LAUNCHERS: dict[LauncherName, Launcher[tuple[Replica, ...]]] = {
    "ssh": Launcher(ssh.write),
}
