"""A layout's settings in YAML, JSON or TOML."""

import ast
import difflib
import re
from collections.abc import Iterator, Mapping

import msgspec

from rankplan.errors import InputError
from rankplan.readers.documents import MAX_DOCUMENT_BYTES, Document, load_document
from rankplan.readers.located import KeyPath, place_at
from rankplan.verify.layouts.settings import (
    DEGREES,
    EXPERT_DEGREES,
    ProgramName,
    Setting,
    Stated,
    key_of,
    plain_name,
    spellings,
)
from rankplan.verify.shell import Unknown

_DEEPEST = 3
_TYPO_LIKENESS = 0.92
_KEY = r"""(?m)^[ \t]*+["'\u201c\u2018]?([\w.-]{2,60}+)["'\u201d\u2019]?[ \t]*+:"""
_FLOW_STYLE = r"(?m)^[ \t]*+(\w++:[ \t]*+)?\{"
_TOML_TABLE = r"(?m)^[ \t]*\[(parallelism|training)\]"
_RECIPE = r"(?ms)^PARALLELISM = (\{.{,100000}?\})$"
_DEEPSPEED_KEYS = frozenset(
    {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
)
# Keys that only one engine has. Its degrees mean something else than the others'.
_ENGINE_KEYS: tuple[tuple[ProgramName, str], ...] = (
    ("vllm", r"enable_expert_parallel"),
    ("sglang", r"enable_dp_attention|attn_dp_size|moe_a2a_backend"),
    ("trtllm", r"enable_attention_dp|moe_(expert|tensor)_parallel_size"),
)
_NOT_THE_LAYOUT = ("cluster", "objective", "launch", "comm", "profiling", "validation")


def _names_layout(name: str) -> bool:
    """An ep_size or a replica count alone also occurs in models' and services' configs."""
    return name in _DEEPSPEED_KEYS or (
        key_of(name) in DEGREES and name not in ("ep_size", "replicas")
    )


def holds_settings(text: str) -> bool:
    if len(text) > MAX_DOCUMENT_BYTES or text.startswith("#!"):
        return False
    if re.search(_TOML_TABLE, text) or re.search(_RECIPE, text):
        return True
    if re.search(_FLOW_STYLE, text):
        text = re.sub("[{,]", "\n", re.sub(r"(?m)^[ \t]*+#.*", "", text))
    keys = set(re.findall(_KEY, text))
    # Manifests and rankplan's own records name degrees without being layouts.
    return keys.isdisjoint({"apiVersion", "format_version"}) and any(map(_names_layout, keys))


def _load(text: str, file: str) -> Document:
    if recipe := re.search(_RECIPE, text):
        sizes = re.findall(r"(?m)^(SEQUENCE_LENGTH|MICRO_BATCH|GLOBAL_BATCH) = (\d+)$", text)
        try:
            return Document({"parallelism": ast.literal_eval(recipe[1])} | dict(sizes))
        except (ValueError, TypeError, SyntaxError, RecursionError):
            problem, remedy = "it is not made of plain values", "Write its numbers out."
            raise InputError(problem, place="PARALLELISM", remedy=remedy) from None
    if not re.search(_TOML_TABLE, text):
        return load_document(text, file)
    try:
        return Document(msgspec.toml.decode(text))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}", remedy="Correct that line.") from None


def _leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    if not isinstance(value, Mapping):
        yield path, value
    elif len(path) < _DEEPEST:
        for key, each in value.items():
            if key not in _NOT_THE_LAYOUT:
                yield from _leaves(each, (*path, str(key)))


def _meant(name: str, value: object) -> str | None:
    """The degree that an unknown key misspells."""
    if type(value) is not int or "par" not in name:
        return None
    degrees = [spelling for spelling, key in spellings().items() if key in DEGREES]
    return next(iter(difflib.get_close_matches(plain_name(name), degrees, 1, _TYPO_LIKENESS)), None)


def _program(document: Document, settings: Mapping[str, Setting]) -> ProgramName | None:
    top = document.value if isinstance(document.value, Mapping) else {}
    if not _DEEPSPEED_KEYS.isdisjoint(top):
        return "deepspeed"
    titan = any(re.match(r"(parallelism|training)\..*_degree$", s.name) for s in settings.values())
    names = " ".join(plain_name(each.name) for each in settings.values())
    engine = next((name for name, mark in _ENGINE_KEYS if re.search(mark, names)), None)
    return "torchtitan" if titan else engine


def stated_in_document(text: str, file: str) -> Stated:
    document = _load(text, file)
    settings: dict[str, Setting] = {}
    for path, value in _leaves(document.value):
        name, line = ".".join(path), document.line_of(path)
        # As in `tensor_parallel: {size: 8}`.
        key = key_of(name.removesuffix(".size").removesuffix(".degree"))
        if key is None and path and (meant := _meant(path[-1], value)):
            place, remedy = place_at(line, path), f"Did you mean {meant}?"
            raise InputError("this key is not known", place=place, remedy=remedy)
        if key is None or (value is None and (key not in DEGREES or key in EXPERT_DEGREES)):
            continue
        if isinstance(value, str) and ("$" in value or "{{" in value):
            value = Unknown(value)
        if key in DEGREES and key in settings and settings[key].value != value:
            problem = f"it contradicts {settings[key].name}"
            raise InputError(problem, place=place_at(line, path), remedy="Keep one of the two.")
        settings[key] = Setting(name, Unknown("an empty value") if value is None else value, line)
    return Stated(settings=settings, program=_program(document, settings))
