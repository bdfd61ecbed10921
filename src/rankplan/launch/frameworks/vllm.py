"""vLLM's arguments, as vllm/engine/arg_utils.py reads them. Each replica is its own server."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rankplan.errors import InputError
from rankplan.launch.flags import flag, flag_name, not_overridden, refuse_layout_flags
from rankplan.launch.hosts import bindings_by_host, describe_host
from rankplan.launch.program import Flag, Program, Replica, Server, Variable
from rankplan.spec.job import Launch, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model
from rankplan.spec.placement import Binding
from rankplan.spec.plan import Outcome
from rankplan.spec.precision import BYTES_PER_VALUE, Precision

CHECKED_AGAINST = "vLLM 0.35.0"

_FIRST_PORT = 8000
_FIRST_MASTER_PORT = 29501
_DTYPES: dict[Precision, str] = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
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


def check(model: Model, serving: Serving, launch: Launch) -> None:
    refuse_layout_flags(launch.command, _LAYOUT_FLAGS)
    _split_port(launch.command)
    _kv_dtype(serving)
    given = {*map(flag_name, launch.command), *dict(launch.env)}
    deliberate = given & {"--max-model-len", "--hf-overrides", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"}
    if model.max_context and _longest(serving) > model.max_context and not deliberate:
        raise InputError(
            f"the longest request has {_longest(serving):,} tokens, and vLLM will not start "
            f"this model with more than {model.max_context:,}",
            place="serve.input_tokens",
            remedy="Shorten the input or the output, or extend the model's context with "
            "--hf-overrides in launch.command.",
        )


def describe(outcome: Outcome, serving: Serving, launch: Launch) -> tuple[Replica, ...]:
    if outcome.placement is None:
        raise TypeError("a launch needs a placement")
    layout, model = outcome.placement.layout, outcome.job.model
    command, first_port = _split_port(launch.command)
    words, revision = _with_model(command, model, serving, launch)
    common = (*revision, *_degrees(layout), *_memory(model, serving))
    bindings = bindings_by_host(outcome)
    led: Counter[str] = Counter()  # replicas whose first node is this one, so far
    replicas = []
    for domain in outcome.record.placement.failure_domains:
        names = list(domain.gpus)
        slot = led[names[0]]
        led[names[0]] += 1
        servers = []
        for node_rank, name in enumerate(names):
            used = [each for each in bindings[name] if each.gpu in domain.gpus[name]]
            role = flag("--headless") if node_rank else flag("--port", first_port + slot)
            flags = (*common, *_nodes(names, node_rank, slot), role)
            program = Program(
                checked_against=CHECKED_AGAINST,
                words=words,
                flags=not_overridden(flags, command),
                layout_flags=(*_LAYOUT_FLAGS, "--port"),
                numa_flags=not_overridden(_numa(used), command),
                env=launch.env,
            )
            host = describe_host(name, used, launch, alone=len(names) == 1)
            servers.append(Server(host, program))
        port = first_port + slot
        replicas.append(
            Replica(index=domain.replica, layout=layout.label, port=port, servers=tuple(servers))
        )
    return tuple(replicas)


def _split_port(command: Sequence[str]) -> tuple[tuple[str, ...], int]:
    """The command without its --port, which becomes the first of each node's ports."""
    rest, port, words = [], str(_FIRST_PORT), iter(command)
    for word in words:
        if flag_name(word) == "--port":
            port = word.partition("=")[2] or next(words, "")
        else:
            rest.append(word)
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) <= 65000):
        raise InputError(
            f"--port is {port!r}", place="launch.command", remedy="Give a number from 1 to 65000."
        )
    return tuple(rest), int(port)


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
    if launch.model_path:
        return (*before, launch.model_path, *after), ()
    loads = _loads_as_planned(model, serving.precision)
    if model.hub_id and loads:
        revision = (flag("--revision", model.revision),) if model.revision else ()
        return (*before, model.hub_id, *after), revision
    what = "the model" if loads else f"a checkpoint of the model in {serving.precision}"
    return (*before, Variable("MODEL_PATH", f"the folder or hub id of {what}"), *after), ()


def _loads_as_planned(model: Model, precision: Precision) -> bool:
    if model.quantization:
        return model.quantization.precision == precision
    return precision in _DTYPES or precision in _ON_LOAD


def _degrees(layout: Layout) -> Iterator[Flag]:
    yield flag("--tensor-parallel-size", layout.tp)
    yield flag("--pipeline-parallel-size", layout.pp)
    if layout.cp > 1:
        yield flag("--prefill-context-parallel-size", layout.cp)


def _memory(model: Model, serving: Serving) -> Iterator[Flag]:
    if serving.precision in _DTYPES:
        yield flag("--dtype", _DTYPES[serving.precision])
    elif serving.precision in _ON_LOAD and not model.quantization:
        # A quantised checkpoint names its own method, and vLLM refuses any other.
        yield flag("--quantization", serving.precision, rivals=("-q",))
    yield flag("--kv-cache-dtype", _kv_dtype(serving))
    yield flag("--max-model-len", _longest(serving))
    if serving.memory_utilization is not None:
        yield flag("--gpu-memory-utilization", serving.memory_utilization)


def _kv_dtype(serving: Serving) -> str:
    activation_bytes = max(2, BYTES_PER_VALUE[serving.precision])
    if BYTES_PER_VALUE[serving.kv_precision] == activation_bytes:
        return "auto"
    if serving.kv_precision not in _KV_DTYPES:
        raise InputError(
            f"vLLM keeps no {serving.kv_precision} cache beside {serving.precision} weights",
            place="serve.kv_precision",
            remedy=f"Use one of {', '.join(_KV_DTYPES)}, or remove the launch section.",
        )
    return _KV_DTYPES[serving.kv_precision]


def _longest(serving: Serving) -> int:
    return serving.input_tokens.longest + serving.output_tokens.longest


def _nodes(names: Sequence[str], node_rank: int, slot: int) -> Iterator[Flag]:
    if len(names) > 1:
        yield flag("--distributed-executor-backend", "mp")  # Ray would choose its own node order
        yield flag("--nnodes", len(names))
        yield flag("--node-rank", node_rank)
        yield flag("--master-addr", names[0])
        yield flag("--master-port", _FIRST_MASTER_PORT + slot)


def _numa(bindings: Sequence[Binding]) -> Iterator[Flag]:
    """One entry for each visible GPU."""
    nodes, cpus = [each.numa for each in bindings], [each.cpus for each in bindings]
    if None in nodes:
        return
    yield flag("--numa-bind", rivals=("--no-numa-bind",))
    yield flag("--numa-bind-nodes", *nodes, rivals=("--no-numa-bind",))
    if all(cpus):
        yield flag("--numa-bind-cpus", *cpus, rivals=("--no-numa-bind", "--numa-bind-nodes"))
