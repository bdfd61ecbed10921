"""SGLang's arguments, as sglang/srt/arg_groups/ reads them. Each replica is its own server."""

from collections.abc import Iterator

from rankplan.cost.serving.engines import sglang_working_gib
from rankplan.errors import InputError
from rankplan.launch.flags import flag, flag_name, not_overridden, refuse_layout_flags
from rankplan.launch.frameworks.serving import (
    DTYPES,
    Seat,
    assumed_share,
    beyond_context,
    kv_dtype,
    longest_request,
    model_source,
    placed_layout,
    replicas,
    split_port,
)
from rankplan.launch.program import RENDEZVOUS, Flag, Program, Replica, Word
from rankplan.spec.job import Launch, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model
from rankplan.spec.plan import Outcome
from rankplan.spec.precision import Precision

CHECKED_AGAINST = "SGLang 1.0.1"

_FIRST_PORT = 30000
_PROMPT_MARGIN_TOKENS = 6  # the longest prompt is this much shorter than the context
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


def check(model: Model, serving: Serving, launch: Launch) -> None:
    refuse_layout_flags(launch.command, _LAYOUT_FLAGS)
    split_port(launch.command, _FIRST_PORT)
    kv_dtype(serving, _KV_DTYPES, "SGLang")


def describe(outcome: Outcome, serving: Serving, launch: Launch) -> tuple[Replica, ...]:
    model, layout = outcome.job.model, placed_layout(outcome)
    command, first_port = split_port(launch.command, _FIRST_PORT)
    words, revision = _with_model(command, model, serving, launch)
    common = (
        *revision,
        *_degrees(layout),
        *_precisions(model, serving),
        flag("--context-length", _context_tokens(model, serving)),
        *_static_memory(outcome, serving),
        flag("--host", "0.0.0.0"),  # its default, loopback, cannot be reached from other nodes
    )
    too_long = beyond_context(model, serving)
    env = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"} if too_long else {}

    def program(seat: Seat) -> Program:
        _check_nodes(layout, seat.nodes)
        # Followers listen on --port too, for health checks. Left alone, --nccl-port is picked at
        # random and bound later, so that two replicas can pick the same one.
        ports = flag("--port", seat.port), flag("--nccl-port", seat.rendezvous_port)
        return Program(
            checked_against=CHECKED_AGAINST,
            words=(*words, *_nodes(seat)),
            flags=not_overridden((*common, *ports), command),
            layout_flags=(*_LAYOUT_FLAGS, "--port"),
            numa_flags=not_overridden(_numa(seat), command),
            env=tuple((env | dict(launch.env)).items()),
        )

    return replicas(outcome, launch, first_port, program)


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
    yield flag("--tp-size", layout.tp * layout.cp)  # attention's CP is carved out of this group
    yield flag("--pp-size", layout.pp)
    if layout.cp > 1:
        yield flag("--attn-cp-size", layout.cp)
        yield flag("--enable-prefill-cp")
        yield flag("--cp-strategy", "zigzag")


def _precisions(model: Model, serving: Serving) -> Iterator[Flag]:
    if serving.precision in DTYPES:
        yield flag("--dtype", DTYPES[serving.precision])
    elif serving.precision == "fp8" and not model.quantization:
        yield flag("--quantization", "fp8")
    yield flag("--kv-cache-dtype", kv_dtype(serving, _KV_DTYPES, "SGLang"))


def _context_tokens(model: Model, serving: Serving) -> int:
    tokens = max(longest_request(serving), serving.input_tokens.longest + _PROMPT_MARGIN_TOKENS)
    if model.max_context is None or beyond_context(model, serving):
        return tokens
    return min(tokens, model.max_context)


def _static_memory(outcome: Outcome, serving: Serving) -> Iterator[Flag]:
    """The share for weights and cache alone: the job's share, less what SGLang works in."""
    if (share := assumed_share(outcome, serving)) is None:
        return
    if share <= 0:
        working_gib = sglang_working_gib(serving, placed_layout(outcome), outcome.job.hardware.gpu)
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


def _nodes(seat: Seat) -> tuple[Word, ...]:
    if seat.nodes == 1:
        return ()
    known = isinstance(seat.leader, str)
    address = f"{seat.leader}:{seat.rendezvous_port}" if known else RENDEZVOUS
    return ("--nnodes", str(seat.nodes), "--node-rank", seat.node_rank, "--dist-init-addr", address)


def _numa(seat: Seat) -> Iterator[Flag]:
    """One entry for each visible GPU."""
    nodes = [each.numa for each in seat.bindings]
    if nodes and None not in nodes:
        yield flag("--numa-node", *nodes)
