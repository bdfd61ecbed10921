"""A commented job file to begin with."""

import io
import math
import sys
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from ruamel.yaml import YAML

from rankplan import catalog
from rankplan.hostlist import compress
from rankplan.spec.hardware import Hardware
from rankplan.spec.model import Model
from rankplan.units import GIB

USUAL_MODEL = "llama-3.1-70b"

_USUAL_SYSTEM = "dgx-h100"
# Twice the weights, or twice Adam's state, which leaves room for the cache or the activations.
_SERVING_BYTES, _TRAINING_BYTES = 4, 32


def roomy_preset(model: Model, *, serves: bool) -> str:
    """A power of two of the usual system, and at least two. A rule of thumb, not a plan."""
    system = catalog.systems()[_USUAL_SYSTEM]
    node_bytes = system.gpus_per_node * catalog.gpus()[system.gpu].gpu.memory_gib * GIB
    nodes = model.parameters * (_SERVING_BYTES if serves else _TRAINING_BYTES) / node_bytes
    return f"{2 ** math.ceil(math.log2(max(nodes, 2)))}x {system.name}"


def starter_job(model: str, cluster: Mapping[str, Any], hardware: Hardware, *, serves: bool) -> str:
    """`hardware` is what `cluster` stands for. The commented keys take their values from it."""
    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    templates.filters["text"] = _quoted
    source = (files("rankplan") / "data/starter.yaml.j2").read_text("utf-8")
    free = [hardware.cluster.nodes[each.node].name for each in hardware.free]
    return templates.from_string(source).render(
        model=model, cluster=cluster, hardware=hardware, free_nodes=compress(free), serves=serves
    )


def _quoted(text: str) -> str:
    """One line of ASCII that YAML reads back as this text."""
    yaml, line = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_style, yaml.allow_unicode, yaml.width = '"', False, sys.maxsize  # type: ignore[assignment]
    yaml.dump(text, line)
    return line.getvalue().partition("\n")[0]
