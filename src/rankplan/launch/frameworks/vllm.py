"""vLLM's arguments, as vllm/engine/arg_utils.py reads them. Each replica is its own server."""

from collections.abc import Iterator, Sequence

from rankplan.cost.serving.engines import engine_limits
from rankplan.launch.flags import (
    environment,
    flag,
    flag_name,
    layout_flags,
    not_overridden,
    refuse_layout_flags,
)
from rankplan.launch.frameworks.serving import (
    DTYPES,
    Seat,
    assumed_share,
    kv_dtype,
    model_source,
    replicas,
    split_port,
)
from rankplan.launch.hosts import placement_of
from rankplan.launch.program import Flag, Program, Replica, Variable
from rankplan.spec.context_limit import beyond_context, context_limit
from rankplan.spec.job import Launch, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model
from rankplan.spec.placement import Binding
from rankplan.spec.plan import Outcome
from rankplan.spec.precision import Precision

CHECKED_AGAINST = "vLLM 0.35.0"

_FIRST_PORT = 8000
# What vLLM can quantise while it loads. 0.35 prefers "fp8_per_tensor", but old releases lack it.
_ON_LOAD: tuple[Precision, ...] = ("fp8", "mxfp4")
_KV_DTYPES: dict[Precision, str] = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "fp8",
    "int8": "int8_per_token_head",
    "int4": "int4_per_token_head",
}
_LAYOUT_FLAGS = {
    "--tensor-parallel-size": "tp",
    "-tp": "tp",
    "--prefill-context-parallel-size": "cp",
    "-pcp": "cp",
    "--decode-context-parallel-size": "cp",
    "-dcp": "cp",
    "--pipeline-parallel-size": "pp",
    "-pp": "pp",
    "--data-parallel-size": "dp",
    "-dp": "dp",
    "--distributed-executor-backend": None,
    "--device-ids": None,
    "--nnodes": None,
    "--node-rank": None,
    "--master-addr": None,
    "--headless": None,
}
_EXPERT_FLAGS = {
    "--enable-expert-parallel": "ep",
    "--no-enable-expert-parallel": "ep",
    "-ep": "ep",
    # These would move DP ranks between nodes, or give a replica several endpoints.
    **dict.fromkeys(("-dpl", "-dpr", "-dpn", "-dpb", "-dph", "-dpe", "-dpm")),
    "--data-parallel-size-local": None,
    "--data-parallel-start-rank": None,
    "--data-parallel-rank": None,
    "--data-parallel-backend": None,
    "--data-parallel-hybrid-lb": None,
    "--data-parallel-external-lb": None,
    "--data-parallel-multi-port-external-lb": None,
}


def check(model: Model, serving: Serving, launch: Launch) -> None:
    refuse_layout_flags(launch.command, layout_flags(model, _LAYOUT_FLAGS, _EXPERT_FLAGS))
    split_port(launch.command, _FIRST_PORT)
    kv_dtype(serving, _KV_DTYPES, "vLLM")


def describe(outcome: Outcome, serving: Serving, launch: Launch) -> tuple[Replica, ...]:
    model, layout = outcome.job.model, placement_of(outcome).layout
    command, first_port = split_port(launch.command, _FIRST_PORT)
    words, revision = _with_model(command, model, serving, launch)
    common = (*revision, *_degrees(layout), *_memory(outcome, serving))
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"} if beyond_context(model, serving) else {}

    def program(seat: Seat) -> Program:
        role = flag("--port", seat.port) if seat.leads else flag("--headless")
        return Program(
            checked_against=CHECKED_AGAINST,
            words=(*words, *_nodes(seat)),
            flags=not_overridden((*common, *_rendezvous(seat, layout), role), command),
            layout_flags=(*layout_flags(model, _LAYOUT_FLAGS, _EXPERT_FLAGS), "--port"),
            numa_flags=not_overridden(_numa(seat.bindings), command),
            env=environment(env, launch),
        )

    return replicas(outcome, launch, first_port, program, 2 if layout.attention_dp > 1 else 1)


def _with_model(
    command: tuple[str, ...], model: Model, serving: Serving, launch: Launch
) -> tuple[tuple[str | Variable, ...], tuple[Flag, ...]]:
    """The command with a model in it, and the flag for that model's revision."""
    if not command or command[0].startswith("-"):
        command = ("vllm", "serve", *command)
    cut = command.index("serve") + 1 if "serve" in command else len(command)
    before, after = command[:cut], command[cut:]
    if "--model" in map(flag_name, command) or (after and not after[0].startswith("-")):
        return command, ()
    if "serve" not in command:
        before = (*before, "--model")
    source, revision = model_source(model, serving, launch, (*DTYPES, *_ON_LOAD))
    return (*before, source, *after), revision


def _degrees(layout: Layout) -> Iterator[Flag]:
    yield flag("--tensor-parallel-size", layout.tp * layout.cp)  # CP is carved out of this group
    yield flag("--pipeline-parallel-size", layout.pp)
    if layout.cp > 1:
        yield flag("--decode-context-parallel-size", layout.cp)  # prefill CP needs an MLA model
    if layout.attention_dp > 1:
        yield flag("--data-parallel-size", layout.attention_dp)
    if layout.degree("ep") > 1:  # there is no EP size: all ranks of a stage share out the experts
        yield flag("--enable-expert-parallel")


def _memory(outcome: Outcome, serving: Serving) -> Iterator[Flag]:
    model = outcome.job.model
    if serving.precision in DTYPES:
        yield flag("--dtype", DTYPES[serving.precision])
    elif serving.precision in _ON_LOAD and not model.quantization:
        # A quantised checkpoint names its own method, and vLLM refuses any other.
        yield flag("--quantization", serving.precision, rivals=("-q",))
    yield flag("--kv-cache-dtype", kv_dtype(serving, _KV_DTYPES, "vLLM"))
    yield flag(*context_limit(model, serving))
    if (share := assumed_share(outcome, serving)) is not None:
        yield flag("--gpu-memory-utilization", share)
    if placement_of(outcome).layout.attention_dp > 1:
        # The limit of each DP rank. Low-latency backends take steps of 256 tokens, and refuse more.
        sequences = engine_limits(serving, outcome.job.hardware.gpu)[1]
        yield flag("--max-num-seqs", sequences, rivals=("--all2all-backend",))


def _nodes(seat: Seat) -> tuple[str | Variable, ...]:
    if seat.nodes == 1:
        return ()
    return ("--node-rank", seat.node_rank, "--master-addr", seat.leader)


def _rendezvous(seat: Seat, layout: Layout) -> Iterator[Flag]:
    """vLLM works out a node's DP ranks from --node-rank, and their address from --master-addr."""
    if seat.nodes > 1:
        yield flag("--distributed-executor-backend", "mp")  # Ray would choose its own node order
        yield flag("--nnodes", seat.nodes)
        yield flag("--master-port", seat.rendezvous_port)
        if layout.attention_dp > 1:
            yield flag("--data-parallel-rpc-port", seat.rendezvous_port + 1, rivals=("-dpp",))


def _numa(bindings: Sequence[Binding]) -> Iterator[Flag]:
    """One entry for each visible GPU, whichever DP rank it belongs to."""
    nodes, cpus = [each.numa for each in bindings], [each.cpus for each in bindings]
    if not nodes or None in nodes:
        return
    yield flag("--numa-bind", rivals=("--no-numa-bind",))
    yield flag("--numa-bind-nodes", *nodes, rivals=("--no-numa-bind",))
    if all(cpus):
        yield flag("--numa-bind-cpus", *cpus, rivals=("--no-numa-bind", "--numa-bind-nodes"))
