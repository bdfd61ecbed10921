"""A script of the user's own over PyTorch's FSDP. It reads the plan from its environment."""

from rankplan.launch.flags import environment
from rankplan.launch.frameworks.training import (
    chosen_candidate,
    require_command,
    script_settings,
    state_copies,
)
from rankplan.launch.hosts import training_run
from rankplan.launch.program import Program, TrainingRun
from rankplan.spec.job import Launch, Training
from rankplan.spec.model import Model
from rankplan.spec.plan import Outcome

CHECKED_AGAINST = "PyTorch 2.13"

_SHARDING_STRATEGIES = {0: "NO_SHARD", 2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}
_HYBRID_STRATEGIES = {2: "_HYBRID_SHARD_ZERO2", 3: "HYBRID_SHARD"}


def check(model: Model, training: Training, launch: Launch) -> None:
    require_command(launch)


def describe(outcome: Outcome, training: Training, launch: Launch) -> TrainingRun:
    chosen, copies = chosen_candidate(outcome), state_copies(outcome)
    strategies = _HYBRID_STRATEGIES if copies > 1 else _SHARDING_STRATEGIES
    sharding = {
        "RANKPLAN_SHARDING_STRATEGY": strategies[chosen.zero],
        "RANKPLAN_SHARD_SIZE": str(chosen.dp // copies if chosen.zero else 1),
        "RANKPLAN_RESHARD_AFTER_FORWARD": str(int(chosen.zero == 3)),
    }
    program = Program(
        checked_against=CHECKED_AGAINST,
        words=launch.command,
        flags=(),
        layout_flags=(),
        env=environment(sharding | script_settings(chosen, training), launch),
    )
    return training_run(outcome, program, launch)
