"""SGLang's arguments, as sglang/srt/arg_groups/ reads them. Each replica is its own server."""

from collections.abc import Iterator

from rankplan.cost.serving.engines import predates, sglang_working_gib
from rankplan.errors import InputError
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
from rankplan.launch.program import RENDEZVOUS, Flag, Program, Replica, Word
from rankplan.spec.context_limit import beyond_context, context_limit
from rankplan.spec.job import Launch, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model
from rankplan.spec.plan import Outcome
from rankplan.spec.precision import Precision

CHECKED_AGAINST = "SGLang 1.0.1"

_FIRST_PORT = 30000
_PORTS_OF_ATTENTION_DP = 16  # it derives some from --dist-init-addr, up to 13 above that port
# The first releases that are known to read these.
_DP_LM_HEAD, _EP_SIZE_ALONE, _ATTN_DP_SIZE = (0, 4, 10), (0, 5, 0), (0, 5, 22)
_KV_DTYPES: dict[Precision, str] = {"bf16": "bfloat16", "fp8": "fp8_e4m3"}
_LAYOUT_FLAGS = {
    "--tp": "tp",
    "--tp-size": "tp",
    "--tensor-parallel-size": "tp",
    "--attn-cp-size": "cp",
    "--attention-context-parallel-size": "cp",
    "--pp-size": "pp",
    "--pipeline-parallel-size": "pp",
    "--dp": "dp",
    "--dp-size": "dp",
    "--data-parallel-size": "dp",
    "--attn-dp-size": None,
    "--base-gpu-id": None,
    "--gpu-id-step": None,
    "--nnodes": None,
    "--node-rank": None,
    "--dist-init-addr": None,
    "--nccl-init-addr": None,
    "--nccl-port": None,
}
_EXPERT_FLAGS = {
    "--ep": "ep",
    "--ep-size": "ep",
    "--expert-parallel-size": "ep",
    "--enable-ep-moe": "ep",
    "--enable-dp-attention": "dp",
    "--attention-data-parallel-size": "dp",
    "--moe-dp-size": None,
    "--moe-data-parallel-size": None,
}


def check(model: Model, serving: Serving, launch: Launch) -> None:
    refuse_layout_flags(launch.command, layout_flags(model, _LAYOUT_FLAGS, _EXPERT_FLAGS))
    split_port(launch.command, _FIRST_PORT)
    kv_dtype(serving, _KV_DTYPES, "SGLang")


def describe(outcome: Outcome, serving: Serving, launch: Launch) -> tuple[Replica, ...]:
    model, layout = outcome.job.model, placement_of(outcome).layout
    command, first_port = split_port(launch.command, _FIRST_PORT)
    words, revision = _with_model(command, model, serving, launch)
    common = (
        *revision,
        *_degrees(layout),
        *_experts(model, serving, layout),
        *_precisions(model, serving),
        flag(*context_limit(model, serving)),
        *_static_memory(outcome, serving),
        flag("--host", "0.0.0.0"),  # its default, loopback, cannot be reached from other nodes
    )
    env = dict.fromkeys(_switches(model, serving, layout), "1")

    def program(seat: Seat) -> Program:
        _check_nodes(layout, seat.nodes)
        # Followers listen on --port too, for health checks. Left alone, --nccl-port is picked at
        # random and bound later, so that two replicas can pick the same one.
        ports = flag("--port", seat.port), flag("--nccl-port", seat.rendezvous_port)
        return Program(
            checked_against=CHECKED_AGAINST,
            words=(*words, *_nodes(seat, layout)),
            flags=not_overridden((*common, *ports), command),
            layout_flags=(*layout_flags(model, _LAYOUT_FLAGS, _EXPERT_FLAGS), "--port"),
            numa_flags=not_overridden(_numa(seat), command),
            env=environment(env, launch),
        )

    ports_each = _PORTS_OF_ATTENTION_DP if layout.attention_dp > 1 else 1
    return replicas(outcome, launch, first_port, program, ports_each)


def _with_model(
    command: tuple[str, ...], model: Model, serving: Serving, launch: Launch
) -> tuple[tuple[Word, ...], tuple[Flag, ...]]:
    """The command with a model in it, and the flag for that model's revision."""
    if not command or command[0].startswith("-"):
        command = ("sglang", "serve", *command)
    after = command[command.index("serve") + 1 :] if "serve" in command else ()
    named = not {"--model", "--model-path"}.isdisjoint(map(flag_name, command))
    if named or (after and not after[0].startswith("-")):
        return command, ()
    source, revision = model_source(model, serving, launch, (*DTYPES, "fp8"))
    return (*command, "--model-path", source), revision


def _degrees(layout: Layout) -> Iterator[Flag]:
    yield flag("--tp-size", _tp_size(layout))
    yield flag("--pp-size", layout.pp)
    if layout.cp > 1:
        yield flag("--attn-cp-size", layout.cp)
        yield flag("--enable-prefill-cp")
        yield flag("--cp-strategy", "zigzag")


def _tp_size(layout: Layout) -> int:
    """Attention's CP and DP, and EP, are carved out of this group."""
    return layout.tp * layout.cp * layout.attention_dp


def _experts(model: Model, serving: Serving, layout: Layout) -> Iterator[Flag]:
    if layout.degree("ep") > 1:
        yield flag("--ep-size", layout.ep)
        if predates(serving, _EP_SIZE_ALONE):
            _check_whole_experts(serving, layout)
            yield flag("--enable-ep-moe")
    if layout.attention_dp == 1:
        return
    if predates(serving, _ATTN_DP_SIZE):
        yield flag("--dp-size", layout.attention_dp)
        yield flag("--enable-dp-attention")
    else:
        yield flag("--attn-dp-size", layout.attention_dp)
    if not predates(serving, _DP_LM_HEAD):  # the plan slices the output head by attention's TP
        yield flag("--enable-dp-lm-head", rivals=("--enable-tp-lm-head-all-to-all",))
    shape = model.shape
    dense = shape.ffn_size if shape and shape.experts and shape.experts.dense_layers else 0
    if dense and (layout.tp == 1 or _cuts_blocks(dense, model, layout)):
        yield flag("--moe-dense-tp-size", 1)  # its only other choice


def _check_whole_experts(serving: Serving, layout: Layout) -> None:
    if layout.degree("expert_tp") > 1:
        raise InputError(
            f"SGLang {serving.engine_version} cannot both spread experts and slice them",
            place="serve.engine_version",
            remedy="Use 0.5 or later, or pin layout.ep or layout.expert_tp to 1.",
        )


def _cuts_blocks(ffn_size: int, model: Model, layout: Layout) -> bool:
    """SGLang slices a plain MLP over attention DP too, and refuses to cut a block of one scale."""
    block = (model.quantization and model.quantization.block_size) or 1
    return layout.attention_dp > 1 and ffn_size % (_tp_size(layout) * block) > 0


def _switches(model: Model, serving: Serving, layout: Layout) -> Iterator[str]:
    """The settings that have a variable and no flag."""
    if beyond_context(model, serving):
        yield "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    shared = model.shape.experts.shared_ffn_size if model.shape and model.shape.experts else 0
    if _cuts_blocks(shared, model, layout):
        yield "SGLANG_SHARED_EXPERT_TP1"


def _precisions(model: Model, serving: Serving) -> Iterator[Flag]:
    if serving.precision in DTYPES:
        yield flag("--dtype", DTYPES[serving.precision])
    elif serving.precision == "fp8" and not model.quantization:
        yield flag("--quantization", "fp8")
    yield flag("--kv-cache-dtype", kv_dtype(serving, _KV_DTYPES, "SGLang"))


def _static_memory(outcome: Outcome, serving: Serving) -> Iterator[Flag]:
    """The share for weights and cache alone: the job's share, less what SGLang works in."""
    if (share := assumed_share(outcome, serving)) is None:
        return
    if share <= 0:
        working_gib = sglang_working_gib(
            serving, placement_of(outcome).layout, outcome.job.hardware.gpu
        )
        raise InputError(
            f"SGLang works in about {working_gib:.0f} GiB, which leaves nothing for the weights",
            place="serve.memory_utilization",
            remedy="Raise it, or remove the key.",
        )
    yield flag("--mem-fraction-static", share)


def _check_nodes(layout: Layout, nodes: int) -> None:
    if layout.pp % nodes and nodes % layout.pp:
        raise InputError(
            f"SGLang cannot spread PP {layout.pp} over {nodes} nodes",
            place="layout.pp",
            remedy="Pin a PP that divides a replica's nodes, or is a multiple of them.",
        )


def _nodes(seat: Seat, layout: Layout) -> tuple[Word, ...]:
    if seat.nodes == 1:
        # Without it, attention DP derives its ports from --port, and meets the next replica's.
        own = "--dist-init-addr", f"127.0.0.1:{seat.rendezvous_port}"
        return own if layout.attention_dp > 1 else ()
    known = isinstance(seat.leader, str)
    address = f"{seat.leader}:{seat.rendezvous_port}" if known else RENDEZVOUS
    return ("--nnodes", str(seat.nodes), "--node-rank", seat.node_rank, "--dist-init-addr", address)


def _numa(seat: Seat) -> Iterator[Flag]:
    """One entry for each visible GPU."""
    nodes = [each.numa for each in seat.bindings]
    if nodes and None not in nodes:
        yield flag("--numa-node", *nodes)
