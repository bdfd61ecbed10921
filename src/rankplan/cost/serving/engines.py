"""Each engine's defaults, as its source sets them. docs/frameworks.md names the files."""

import re

from rankplan.spec.hardware import Gpu
from rankplan.spec.job import EngineName, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.precision import BYTES_PER_VALUE
from rankplan.units import GIB, MIB

BLOCK_TOKENS: dict[EngineName, int] = {"vllm": 16, "sglang": 1, "trtllm": 32}
VOCAB_MULTIPLE = 64  # vLLM and SGLang pad the whole vocabulary to this

_VLLM_COUNTS_GRAPHS = (0, 20, 0)  # the first release after 2026-04-21
_SGLANG_PREFILL_GRAPHS_MIB = 464  # 8 MiB for each of about 58 captured sizes


def activation_bytes(serving: Serving) -> float:
    """Also the size of what quantisation leaves alone."""
    return max(BYTES_PER_VALUE[serving.precision], 2)


def predates(serving: Serving, release: tuple[int, int, int]) -> bool:
    """A version that is not given, or is no release number, stands for a current one."""
    found = re.search(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", serving.engine_version or "")
    return found is not None and tuple(int(part or 0) for part in found.groups()) < release


def vllm_counts_graphs(serving: Serving) -> bool:
    return not predates(serving, _VLLM_COUNTS_GRAPHS)


def engine_limits(serving: Serving, gpu: Gpu) -> tuple[int, int]:
    """The tokens of one step, and the requests that may run at once."""
    memory_gib = gpu.memory_gib
    if serving.engine == "trtllm":
        return 8192, 2048
    if serving.engine == "sglang":
        steps = ((20, 2048), (60, 4096), (160, 8192))
        return next((tokens for gib, tokens in steps if memory_gib < gib), 16384), 2048
    if memory_gib < 70 or gpu.generation == "ampere":
        return 2048, 256
    return (16384 if memory_gib >= 160 else 8192), 1024


def sglang_working_gib(serving: Serving, layout: Layout, gpu: Gpu) -> float:
    """What SGLang keeps out of its static share, by its own rule of thumb."""
    large, wide = gpu.memory_gib > 60, layout.tp * layout.cp >= 4 or gpu.memory_gib >= 160
    graph_batch = (512 if wide else 256) if large else (160 if wide else 128)
    graphs_mib = 2 * graph_batch + _SGLANG_PREFILL_GRAPHS_MIB
    mib = 512 + 1.5 * engine_limits(serving, gpu)[0] + 128 * layout.replica_gpus + graphs_mib
    return max(mib * MIB / GIB, 10 if large else 0)


def memory_share(serving: Serving, layout: Layout, gpu: Gpu) -> float:
    """The value of the engine's own setting, which means something else in each.

    vLLM's bounds all that it holds, and SGLang's only weights and cache. TensorRT-LLM's is the
    cache's share of what everything else leaves free.
    """
    given = serving.memory_utilization
    if serving.engine == "sglang":
        return round((given or 1) - sglang_working_gib(serving, layout, gpu) / gpu.memory_gib, 3)
    return given or (0.92 if serving.engine == "vllm" and vllm_counts_graphs(serving) else 0.9)
