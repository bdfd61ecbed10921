"""This process: its rank, where it runs, and its time limit."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping

from rankplan import shim
from rankplan.errors import InputError
from rankplan.hostlist import expand, format_cpu_list
from rankplan.spec.probe import RankSeen

FAILED = 2
_GRACE_S = 3


def rendezvous(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that torch.distributed starts from, under any launcher."""
    try:
        names = shim.find_rank(dict(env))
    except shim.Stop as stop:
        raise InputError(str(stop)) from None
    rank, local, world = (int(env[name]) for name in names)
    if world < 2 or rank >= world:
        problem = f"this is rank {rank} of {world}, so there is nothing to measure"
        raise InputError(problem, remedy="Start two or more ranks, one for each GPU.")
    master = env.get("MASTER_ADDR")
    if not master and "SLURM_PROCID" in names and env.get("SLURM_STEP_NODELIST"):
        master = expand(env["SLURM_STEP_NODELIST"])[0]
    if not master and env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(world):
        master = "127.0.0.1"
    if not master:
        raise InputError("MASTER_ADDR is not set", remedy="Set it to the host of rank 0.")
    found = {"RANK": str(rank), "LOCAL_RANK": str(local), "WORLD_SIZE": str(world)}
    return found | {"MASTER_ADDR": master, "MASTER_PORT": env.get("MASTER_PORT") or "29500"}


def seen_here(env: Mapping[str, str]) -> RankSeen:
    """All but the GPU."""
    slurm_name = env.get("SLURMD_NODENAME") if "SLURM_STEP_NUM_TASKS" in env else None
    bound = hasattr(os, "sched_getaffinity")
    # A list that starts with ^ names the adapters that are not used.
    adapters = env.get("NCCL_IB_HCA", "")
    nics = [] if adapters.startswith("^") else adapters.lstrip("=").split(",")
    return RankSeen(
        rank=int(env["RANK"]),
        host=env.get("RANKPLAN_HOST") or slurm_name or socket.gethostname(),
        local_rank=int(env["LOCAL_RANK"]),
        cpus=format_cpu_list(os.sched_getaffinity(0)) if bound else None,
        nics=tuple(each.partition(":")[0] for each in nics if each),
    )


def gpu_index(uuid: str) -> int | None:
    """CUDA's own numbers depend on CUDA_VISIBLE_DEVICES, so nvidia-smi is asked."""
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader", f"--id={uuid}"]
    try:
        return int(subprocess.run(query, capture_output=True, timeout=20, check=True).stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def end_after(limit_s: float, last_words: Callable[[], None]) -> None:
    """Ends the process then, even inside a call that never returns or while it shuts down."""

    def end() -> None:
        try:
            last_words()
        finally:
            os._exit(FAILED)

    timer = threading.Timer(limit_s, end)
    timer.daemon = True
    timer.start()
    # For a call that hangs while it holds the interpreter's lock.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limit_s) + _GRACE_S)
