"""A layout's settings on a command line, alone or in a script or a Kubernetes manifest."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from msgspec.structs import replace

from rankplan.readers.documents import load_document
from rankplan.verify.layouts.settings import DEGREES, ProgramName, Setting, Stated, key_of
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
_MANY_WORDS = r"(?i)args|opt(ion)?s|flags|\[@\]"
_OWN_ARGUMENTS = r"""["']?\$\{?[@*]\}?["']?"""
# On a command line these belong to Slurm or Docker, or give a limit and not a load.
_IGNORED = frozenset({"world_size", "input_tokens", "placement"})


def _words(command: Command) -> list[Word]:
    """`--flag=value` becomes two words. A script is judged as run with no arguments."""
    words: list[Word] = []
    for word in command.words:
        text = str(word)
        joined = re.fullmatch(r"""(?s)["']?(--?[\w.-]+)=(.*)""", text)
        if joined:
            words += [joined[1], joined[2] if isinstance(word, str) else Unknown(joined[2])]
        elif not re.fullmatch(_OWN_ARGUMENTS, text):
            words.append(word)
    return words


def _is_flag(word: Word) -> bool:
    return isinstance(word, str) and re.match(r"--?[A-Za-z]", word) is not None


def _settings(words: Sequence[Word], line: int | None) -> dict[str, Setting]:
    """The last mention of a flag wins, as in argparse."""
    settings = {}
    for word, after in zip(words, [*words[1:], "--end"], strict=True):
        if isinstance(word, str) and _is_flag(word) and (key := key_of(word)):
            key = "ep_over_all" if word == "-ep" else key  # vLLM's short form
            alone = key in _SWITCHES or _is_flag(after)
            slurms = word in ("--nodes", "--gpus-per-node")
            if key not in _IGNORED and not slurms:
                settings[key] = Setting(word, True if alone else after, line)
    return settings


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
    words = _words(command)
    if not words or words[0] in _PRINTERS or "--help" in words:
        return None
    joined = " ".join(word if isinstance(word, str) and " " not in word else "?" for word in words)
    program = next((name for name, mark in _PROGRAMS if re.search(mark, joined)), None)
    if program is None:
        return None
    settings, hidden = _settings(words, command.line), tuple(_hidden(words))
    if program == "torchtitan" and not hidden and DEGREES.isdisjoint(settings):
        hidden = ("its recipe",)
    return Stated(settings=settings, program=program, is_command=True, hidden=hidden)


def _container_scripts(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _container_scripts(each)
    elif isinstance(value, Mapping):
        parts = [value.get(key) for key in ("command", "args")]
        words = [str(word) for part in parts if isinstance(part, list) for word in part]
        if "-c" in words[:-1]:
            yield words[words.index("-c") + 1]
        # Kubernetes fills in $(NAME), so such a word stays unresolved.
        yield " ".join('"$POD_VALUE"' if "$(" in word else shlex.quote(word) for word in words)
        yield from _container_scripts(list(value.values()))


def stated_in_commands(text: str) -> list[Stated]:
    if not re.search(_HINT, text):
        return []
    if text.startswith("#!") or not re.search(r"(?m)^apiVersion:", text):
        # Doubling dollars for torchrun changes no flag and no number.
        text = text.replace(r"[@]//\$/\$\$}", "[@]}")
        return [stated for each in commands(text) if (stated := stated_in_command(each))]
    documents = [load_document(part, None).value for part in re.split(r"(?m)^---$", text)[:256]]
    scripts = dict.fromkeys(filter(None, _container_scripts(documents)))
    found = (replace(each, line=0) for script in scripts for each in commands(script))
    return [stated for each in found if (stated := stated_in_command(each))]
