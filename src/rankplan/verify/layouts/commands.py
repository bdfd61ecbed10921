"""A layout's settings on a command line, alone or in a script or a Kubernetes manifest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from msgspec.structs import replace

from rankplan.verify.layouts.request import serves
from rankplan.verify.layouts.settings import DEGREES, ProgramName, Setting, Stated, key_of
from rankplan.verify.manifests import Container, Workload
from rankplan.verify.options import option
from rankplan.verify.shell import Command, Unknown, Word, commands

_HINT = r"vllm|sglang|trtllm|torchtitan|parallel[-_]"
_PRINTERS = ("echo", "printf", "pip", "pip3", "grep", "pkill", "pgrep", "for", "fail", "given")
_PROGRAMS: tuple[tuple[ProgramName, str], ...] = (
    ("vllm", r"(^|[ /])vllm serve\b|vllm\.entrypoints\.|vllm/vllm-openai\S* .*--model"),
    ("sglang", r"(^|[ /])sglang serve\b|sglang\.launch_server"),
    ("trtllm", r"(^|[ /])trtllm-serve (?!disaggregated)"),
    ("torchtitan", r"torchtitan[./]train|--parallelism\.|--training\.\S*_degree"),
    ("deepspeed", r"--deepspeed\b.*(-parallel-size)|-parallel-size.* --deepspeed"),
    (
        "megatron",
        r"--(tensor|pipeline|expert)[-_]model[-_]parallel[-_]size|pretrain_gpt\.py .*--num-l",
    ),
)
_SWITCHES = frozenset(
    {"sequence_parallel", "distributed_optimizer", "fsdp", "dp_outermost"}
    | {"recompute_selective", "recompute_full", "ep_over_all", "dp_attention"}
)
_CONFIG_FLAGS = frozenset(
    {"--config", "--job.config_file", "--job.config-file", "--yaml-cfg", "--extra_llm_api_options"}
)
_SHORT = {"-ep": "ep_over_all", "-q": "quantization"}  # vLLM's
_MANY_WORDS = r"(?i)args|opt(ion)?s|flags|\[@\]"
_OWN_ARGUMENTS = r"""["']?\$\{?[@*]\}?["']?"""
# On a command line these belong to Slurm or Docker, or give a limit and not a load.
_IGNORED = frozenset({"world_size", "input_tokens", "placement"})
_NODE_COUNTS = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
_OWN_SIZE = r"-n\d*$|--ntasks(=|$)"
_SIZES_ITSELF = (
    r"(.*/)?(torchrun|deepspeed|accelerate|mpirun|mpiexec)|torch\.distributed\.(run|launch)"
    r"|-[Nn]\d*|--(nodes|ntasks|ntasks-per-node)(=.*)?"
)


def _words(command: Command) -> list[tuple[Word, int]]:
    """With their lines. `--flag=value` is two words. A script is judged with no arguments."""
    words: list[tuple[Word, int]] = []
    for word, line in zip(command.words, command.word_lines, strict=True):
        text = str(word)
        if joined := re.fullmatch(r"""(?s)["']?(--?[\w.-]+)=(.*)""", text):
            value = joined[2] if isinstance(word, str) else Unknown(joined[2])
            words += [(joined[1], line), (value, line)]
        elif not re.fullmatch(_OWN_ARGUMENTS, text):
            words.append((word, line))
    return words


def _is_flag(word: Word) -> bool:
    return isinstance(word, str) and re.match(r"--?[A-Za-z]", word) is not None


def _settings(words: Sequence[tuple[Word, int]]) -> dict[str, Setting]:
    """The last mention of a flag wins, as in argparse."""
    settings = {}
    for (word, line), (after, after_line) in pairwise([*words, ("--end", 0)]):
        if str(word).rpartition("/")[2] in ("serve", "trtllm-serve") and not _is_flag(after):
            settings["model"] = Setting("the model", after, after_line)
        elif isinstance(word, str) and _is_flag(word) and (key := _SHORT.get(word) or key_of(word)):
            alone = key in _SWITCHES or _is_flag(after)
            slurms = word in ("--nodes", "--gpus-per-node")
            if key not in _IGNORED and not slurms:
                settings[key] = Setting(word, True if alone else after, line)
    return settings


def _torchrun_defaults(command: Command, joined: str) -> dict[str, Setting]:
    if not re.search(r"\btorchrun\b|torch\.distributed\.(?:run|launch)\b", joined):
        return {}
    return {
        key: Setting(name, command.env[name], command.env_lines.get(name) or None)
        for key, name in (("nodes", "PET_NNODES"), ("per_node", "PET_NPROC_PER_NODE"))
        if name in command.env
    }


def _hidden(words: Sequence[Word]) -> Iterator[str]:
    """What may hold more flags: a config file, or an unresolved word that is no flag's value."""
    start = next((at for at, word in enumerate(words) if _starts_program(word)), 0)
    for before, word in pairwise(words[start:]):
        if before in _CONFIG_FLAGS:
            yield str(word)
        elif isinstance(word, Unknown) and before != "serve":
            is_value = _is_flag(before) and key_of(str(before)) not in _SWITCHES
            if not is_value or re.search(_MANY_WORDS, word.source):
                yield word.source


def _starts_program(word: Word) -> bool:
    return isinstance(word, str) and bool(
        re.search(r"\.py$|^serve$|^(vllm|sglang|trtllm|torcht)", word)
    )


def stated_in_command(command: Command) -> Stated | None:
    placed = _words(command)
    words = [word for word, _ in placed]
    if not words or words[0] in _PRINTERS or "--help" in words:
        return None
    joined = " ".join(word if isinstance(word, str) and " " not in word else "?" for word in words)
    program = next((name for name, mark in _PROGRAMS if re.search(mark, joined)), None)
    if program is None:
        return None
    settings = _torchrun_defaults(command, joined) | _settings(placed)
    hidden = tuple(_hidden(words))
    if program == "torchtitan" and not hidden and DEGREES.isdisjoint(settings):
        hidden = ("its recipe",)
    return Stated(
        settings=settings, program=program, is_command=True, hidden=hidden, first_line=command.line
    )


def _fills_allocation(command: Command | None) -> bool:
    """Whether neither it nor what started its shell chooses a number of nodes or processes."""
    if command is None:
        return True
    own = any(re.fullmatch(_SIZES_ITSELF, str(word)) for word in command.words)
    return not own and _fills_allocation(command.parent)


def _stated_in(found: Sequence[Command], allocation: Mapping[str, Setting] = {}) -> list[Stated]:
    """A shell that hands its arguments on to an inner command is not counted beside it."""
    pairs = [(each, stated) for each in found if (stated := stated_in_command(each))]
    outer = {(each.parent.line, each.parent.words) for each, _ in pairs if each.parent}
    return [
        replace(stated, settings={**allocation, **stated.settings})
        if not serves(stated) and _fills_allocation(each)
        else stated
        for each, stated in pairs
        if (each.line, each.words) not in outer
    ]


def stated_in_script(text: str) -> list[Stated]:
    if not re.search(_HINT, text):
        return []
    # Doubling dollars for torchrun changes no flag and no number.
    text = text.replace(r"[@]//\$/\$\$}", "[@]}")
    found = commands(text)
    if (nodes := _directive(found, "--nodes", "-N")) is None:
        return _stated_in(found)
    if any(name in text for name in _NODE_COUNTS):
        found = commands(text, dict.fromkeys(_NODE_COUNTS, str(nodes.value)))
    given = {"nodes": nodes}
    resized = any(
        re.match(_OWN_SIZE, str(word))
        for each in found
        if "srun" in each.words or each.words[0] == "#SBATCH"
        for word in each.words
    )
    if not resized and (tasks := _directive(found, "--ntasks-per-node")):
        given["per_node"] = tasks
    return _stated_in(found, given)


def _directive(found: Sequence[Command], *names: str) -> Setting | None:
    """The last plain count that an #SBATCH line gives it."""
    for each in reversed(found):
        given = option(each, names) if each.words[0] == "#SBATCH" else None
        if given and re.fullmatch(r"[1-9][0-9]{0,5}", given.text):
            return Setting(f"#SBATCH {names[0]}", given.text, each.line)
    return None


def stated_in_workload(workload: Workload) -> list[Stated]:
    return [
        replace(stated, settings=_sized(stated, container, workload), owner=workload.title)
        for container in workload.containers
        for stated in _stated_in(container.commands)
    ]


def _sized(stated: Stated, container: Container, workload: Workload) -> dict[str, Setting]:
    """The pods give a training job's size, as far as its command leaves that to them."""
    settings = dict(stated.settings)
    if "per_node" in settings and settings["per_node"].value in ("auto", "gpu"):
        settings["per_node"] = replace(settings["per_node"], value=container.gpus)
    uneven = len({each.gpus for each in workload.workers}) > 1
    if workload.whole and workload.pods and (uneven or "nodes" not in settings):
        each = "" if uneven else str(settings["per_node"].value if "per_node" in settings else "")
        ranks = workload.pods * int(each) if re.fullmatch(r"[0-9]{1,4}", each) else workload.gpus
        settings["world_size"] = Setting("the pods' ranks", ranks, None)
        if uneven:
            settings.pop("per_node", None)
    return settings
