"""DeepSpeed's JSON config, as deepspeed/runtime/config.py reads it, and the flags that pass it."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath

from rankplan.launch.flags import environment, flag, flag_name, not_overridden, refuse_layout_flags
from rankplan.launch.frameworks.training import (
    chosen_candidate,
    micro_batches,
    require_command,
    require_precision,
    script_settings,
)
from rankplan.launch.hosts import training_run
from rankplan.launch.program import Flag, InFolder, Program, TrainingRun
from rankplan.spec.job import Launch, Training
from rankplan.spec.model import Model
from rankplan.spec.plan import Outcome, TrainingCandidate

CHECKED_AGAINST = "DeepSpeed 0.20.3"

_CONFIG = InFolder("ds_config.json")
_MEGATRON_SCRIPT = "pretrain_gpt.py"
_MEGATRON_LAYOUT_FLAGS = {
    "--tensor-model-parallel-size": "tp",
    "--ds-sequence-parallel-size": "cp",
    "--pipeline-model-parallel-size": "pp",
    "--no-pipeline-parallel": "pp",
    "--micro-batch-size": "micro_batch",
    "--zero-stage": "zero",
    "--checkpoint-activations": "recompute",
    "--recompute-granularity": "recompute",
}


def check(model: Model, training: Training, launch: Launch) -> None:
    require_command(launch)
    require_precision(training)
    if _runs_megatron(launch):
        refuse_layout_flags(launch.command, _MEGATRON_LAYOUT_FLAGS)


def describe(outcome: Outcome, training: Training, launch: Launch) -> TrainingRun:
    chosen, megatron = chosen_candidate(outcome), _runs_megatron(launch)
    flags = [flag("--deepspeed")]
    if "--deepspeed-config" not in map(flag_name, launch.command):
        flags.append(Flag("--deepspeed_config", (_CONFIG,)))
    if megatron:
        flags.extend(_megatron_flags(chosen, training))
    program = Program(
        checked_against=CHECKED_AGAINST,
        words=launch.command,
        flags=not_overridden(flags, launch.command),
        layout_flags=tuple(_MEGATRON_LAYOUT_FLAGS) if megatron else (),
        env=environment(script_settings(chosen, training), launch),
    )
    # AutoTP knows nothing of pipelines.
    auto_tp = chosen.tp > 1 and chosen.pp == 1 and not megatron
    text = json.dumps(_config(chosen, training, auto_tp=auto_tp), indent=2) + "\n"
    return training_run(outcome, program, launch, ((_CONFIG.name, text),))


def _runs_megatron(launch: Launch) -> bool:
    return any(PurePosixPath(word).name == _MEGATRON_SCRIPT for word in launch.command[:3])


def _config(chosen: TrainingCandidate, training: Training, *, auto_tp: bool) -> dict[str, object]:
    config: dict[str, object] = {
        "train_micro_batch_size_per_gpu": chosen.micro_batch,
        "gradient_accumulation_steps": micro_batches(chosen, training),
        "zero_optimization": {"stage": chosen.zero, "overlap_comm": training.overlap},
        "bf16": {"enabled": training.precision == "bf16"},
        "fp16": {"enabled": training.precision == "fp16"},
    }
    if auto_tp:
        return config | {"tensor_parallel": {"autotp_size": chosen.tp}}
    # With all three batch sizes, DeepSpeed stops a script whose DP is not the plan's. AutoTP is
    # spared, since its groups are made only after that check.
    return {"train_batch_size": training.global_batch} | config


def _megatron_flags(chosen: TrainingCandidate, training: Training) -> Iterator[Flag]:
    """As Megatron-DeepSpeed's megatron/arguments.py reads them."""
    yield flag("--tensor-model-parallel-size", chosen.tp)
    yield flag("--ds-sequence-parallel-size", chosen.cp)
    yield flag("--pipeline-model-parallel-size", chosen.pp)
    if (chosen.expert_tp or 1) > 1:  # otherwise each TP rank holds whole experts
        yield flag("--enable-expert-tensor-parallelism")
    if chosen.pp == 1:
        yield flag("--no-pipeline-parallel")  # the pipeline engine refuses ZeRO 2 and 3
    yield flag("--micro-batch-size", chosen.micro_batch)
    yield flag("--global-batch-size", training.global_batch)
    yield flag("--seq-length", training.sequence_length)
    yield flag("--zero-stage", chosen.zero)
    if training.precision != "fp32":
        yield flag(f"--{training.precision}", rivals=("--bf16", "--fp16"))
    if chosen.recompute == "full":
        yield flag("--checkpoint-activations")
        yield flag("--deepspeed-activation-checkpointing")
    elif chosen.recompute == "selective":
        yield flag("--recompute-granularity", "selective")
    if training.flash_attention:
        yield flag("--use-flash-attn-v2", rivals=("--use-flash-attn", "--use-flash-attn-triton"))
