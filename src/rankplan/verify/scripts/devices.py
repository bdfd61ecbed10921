"""Which GPUs a rank sees, how it is bound to cores, and Megatron's demand on CUDA's queues."""

import re
from collections.abc import Iterator

from rankplan.plural import counted
from rankplan.spec.findings import Finding, Severity
from rankplan.spec.hardware import Hardware
from rankplan.verify.layouts.servers import server_of
from rankplan.verify.options import Setting, option
from rankplan.verify.ranks.affinity import may_use_nvls
from rankplan.verify.scripts.calls import Call, Script, family, last_option, variable
from rankplan.verify.scripts.nics import varies_by_rank
from rankplan.verify.shell import Command

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_RANKS_A_NODE = {
    "torchrun": ("--nproc-per-node",),
    "mpirun": ("-N", "-npernode", "--npernode"),
}
_BINDERS = ("--numa-binding", "--numa-bind", "--numa-node", "--bind-cores-to-rank")


def findings(script: Script) -> Iterator[Finding]:
    hardware, batch = script.planned.job.hardware, script.named("sbatch", "salloc")
    # The header speaks for every step, so it is searched once.
    per_task, gpu_bind = last_option(batch, "--gpus-per-task"), last_option(batch, "--gpu-bind")
    per_node = last_option(batch, "--ntasks-per-node")
    for command in script.launches:
        yield from _visible(command, hardware)
        yield from _connections(command, hardware)
        calls = family(command)
        yield from _cores(command, calls)
        yield from _too_few(command, _own_ranks(command, calls, hardware), "fault")
        steps = [call for call in calls if call.name == "srun"]
        whole_node = any(
            call.name in ("torchrun", "deepspeed", "vllm", "ray", "accelerate") for call in calls
        )
        tasks = last_option(steps, "-n", "--ntasks")
        if steps and not whole_node and not (tasks and tasks.number == 1):
            yield from _per_task(steps[-1], per_task, gpu_bind, hardware)
            if each := steps[-1].option("--ntasks-per-node") or per_node:
                # Slurm replaces the variable, if it is set outside a step that has GPUs.
                yield from _too_few(command, each.number, "caution")


def _own_ranks(command: Command, calls: list[Call], hardware: Hardware) -> int | None:
    """On one node, as the innermost launcher or the engine is told."""
    for call in reversed(calls):
        if given := call.option(*_RANKS_A_NODE.get(call.name, ())):
            return given.number
    server, backend = server_of(command), option(command, ("--distributed-executor-backend",))
    ranks = server.least_local_ranks if server else None
    by_ray = (ranks or 0) > hardware.gpus_per_node or (backend and backend.text != "mp")
    return None if by_ray else ranks


def _too_few(command: Command, ranks: int | None, severity: Severity) -> Iterator[Finding]:
    visible = variable(command, _VISIBLE)
    if not (ranks and visible and visible.known):
        return
    gpus = len({each.strip() for each in visible.text.split(",")} - {"", "-1"})
    if gpus < ranks:
        message = (
            f"{_VISIBLE}={visible.shown} leaves {counted(gpus, 'GPU')} for the "
            f"{counted(ranks, 'rank')} of a node."
        )
        fix = "List a GPU for each rank, or remove the variable."
        yield visible.finding("too_few_visible_gpus", severity, message, fix)


def _visible(command: Command, hardware: Hardware) -> Iterator[Finding]:
    visible = variable(command, _VISIBLE)
    masked = option(command, ("--virtual-local-rank",))
    if masked := masked or (visible if visible and varies_by_rank(visible, command) else None):
        message = "Each rank sees only its own GPU. Users report slow first collectives and hangs."
        fix = "Leave all of the node's GPUs visible, and select the device by LOCAL_RANK."
        yield masked.finding("gpu_masked_per_rank", "caution", message, fix)
    elif visible and not visible.known:
        yield visible.unresolved(_VISIBLE)
    elif visible and re.fullmatch(r"[0-9]{1,4}(?:, ?[0-9]{1,4}){1,99},?", visible.text):
        gpus = [int(each) for each in visible.text.rstrip(",").split(",")]
        if gpus != sorted(gpus):
            switched = may_use_nvls(hardware)
            effect = (
                "With NVLS, all-gather can return chunks in the wrong order (seen in NCCL 2.26.2)"
                if switched
                else "Local ranks get other GPUs than planned"
            )
            message = f"{_VISIBLE}={visible.shown} is not ascending. {effect}."
            fix = f"Use {_VISIBLE}={','.join(map(str, sorted(set(gpus))))}."
            yield visible.finding(
                "gpu_order_permuted", "fault" if switched else "caution", message, fix
            )


def _per_task(
    step: Call, per_task: Setting | None, bind: Setting | None, hardware: Hardware
) -> Iterator[Finding]:
    per_task, bind = step.option("--gpus-per-task") or per_task, step.option("--gpu-bind") or bind
    flags, cause = step.option("--gres-flags"), bind or per_task
    if not cause or cause.text.endswith("none") or (flags and "allow-task-sharing" in flags.text):
        return
    if not cause.known:
        yield cause.unresolved("Whether each task is confined to its own GPUs")
    elif cause.text != "verbose" and (cause.number or 1) < hardware.gpus_per_node:
        message = (
            "Slurm binds each task to its own GPUs. Under device cgroups it cannot "
            "reach its peers, and NCCL fails."
        )
        fix = "Ask for --gpus-per-node in place of --gpus-per-task, or use --gpu-bind=none."
        severity: Severity = "fault" if (cause.number or 1) == 1 else "caution"
        yield cause.finding("gpu_bound_per_task", severity, message, fix)


def _cores(command: Command, calls: list[Call]) -> Iterator[Finding]:
    steps = [call for call in calls if call.name == "srun"]
    bind, hint = last_option(steps, "--cpu-bind"), last_option(steps, "--hint")
    if bind and "map_cpu" in bind.text:
        message = (
            "map_cpu gives each task one CPU, which its data loaders and NCCL's threads share."
        )
        yield bind.finding(
            "one_cpu_per_rank", "fault", message, "Use mask_cpu, or --cpu-bind=none."
        )
    elif bind and not bind.known and not bind.text.startswith("mask_"):
        yield bind.unresolved("The binding to cores")
    if bind and hint and bind.known and bind.text not in ("verbose", "v"):
        message = "Slurm does not take --hint together with --cpu-bind."
        yield hint.finding("binding_conflict", "caution", message, "Keep one of the two.")
    outer = bind or last_option([call for call in calls if call.name == "mpirun"], "--bind-to")
    binds = outer and outer.known and not re.search(r"\bno(?:ne)?\b|^v(?:erbose)?$", outer.text)
    wrappers = [call.here for call in calls if call.name in ("numactl", "taskset")]
    binders = [
        each
        for each in (outer if binds else None, *wrappers[:1], option(command, _BINDERS))
        if each
    ]
    if len(binders) > 1:
        message = "The ranks are bound to cores twice. The second binding can contradict the first."
        fix = "Keep one; turn a launcher's off with --cpu-bind=none or --bind-to none."
        yield binders[-1].finding("bound_twice", "caution", message, fix)


def _connections(command: Command, hardware: Hardware) -> Iterator[Finding]:
    given = variable(command, _CONNECTIONS)
    fsdp = option(command, ("--use-megatron-fsdp", "--use-torch-fsdp2"))
    sizes = [option(command, (f"--{axis}-parallel-size",)) for axis in ("tensor-model", "context")]
    served = any(re.search(r"\b(?:vllm|sglang)\b", str(word)) for word in command.words[:40])
    split = [size for size in sizes if size and size.number != 1 and not served]
    exempt = hardware.gpu.generation == "blackwell" or option(
        command, ("--overlap-moe-expert-parallel-comm",)
    )
    if not fsdp and (exempt or not split):
        return
    if given and not given.known:
        yield given.unresolved(_CONNECTIONS)
    elif fsdp:
        if given and given.number == 1:
            message = f"Megatron's FSDP refuses to start with {_CONNECTIONS}=1."
            yield given.finding("max_connections", "fault", message, f"unset {_CONNECTIONS}")
    elif given and given.number == 1:
        return
    elif not any(size.known for size in split):
        yield split[0].unresolved(f"Whether Megatron needs {_CONNECTIONS}=1")
    else:
        state = f"it is {given.shown}" if given else "nothing here sets it"
        message = (
            f"Before Blackwell, Megatron starts TP or CP only with {_CONNECTIONS}=1, and {state}."
        )
        sure = given and hardware.gpu.generation
        fix = f"export {_CONNECTIONS}=1"
        yield (given or split[0]).finding(
            "max_connections", "fault" if sure else "caution", message, fix
        )
