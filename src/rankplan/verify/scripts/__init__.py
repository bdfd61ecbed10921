"""Audits launch scripts and Kubernetes manifests for the traps that users have reported."""

import re
from collections.abc import Iterator, Sequence

from rankplan.spec.findings import Finding
from rankplan.spec.plan import Outcome
from rankplan.verify.layouts import started
from rankplan.verify.scripts import devices, experts, kueue, manifests, nics, order
from rankplan.verify.scripts.calls import script_of
from rankplan.verify.shell import Command, commands

_SHELL = re.compile(
    r"(?m)\A\s*+#![^\n]{0,40}sh\b|^#SBATCH\b|^[ \t]*+(?:export[ \t]+\w+="
    r"|(?:\w+=\S*+[ \t]+){0,20}+(?:(?:exec|time|nohup|env|sudo|uv run)[ \t]+)?"
    r"(?:[\w./~$-]{0,200}/)?"
    r"(?:srun|sbatch|salloc|torchrun|deepspeed|mpirun|mpiexec|accelerate|ray|vllm|trtllm-serve|numactl"
    r"|python[\d.]*|bash|docker)[ \t]+[^\s:=]|(?:NCCL_IB_HCA|CUDA_VISIBLE_DEVICES)=)"
)


def recognises(text: str) -> bool:
    return _is_manifest(text) or bool(_SHELL.search(text))


def audit(text: str, file: str, planned: Outcome) -> list[Finding]:
    span = None
    if (shape := planned.job.model.shape) and shape.experts:
        span = experts.span_of(started(text, planned), planned)
    # The last command shows the environment of a script that only sets variables.
    found = (
        _manifest(text, planned, span)
        if _is_manifest(text)
        else _commands(commands(text + "\n\n:"), planned, span)
    )
    return sorted(dict.fromkeys(found), key=lambda each: each.line or 0)


def _is_manifest(text: str) -> bool:
    piped = re.search(r"\A\s*+#!|\bkubectl [^\n]{0,200}<<", text)
    return "apiVersion" in text and not piped and bool(manifests.KIND.search(text))


def _commands(
    found: Sequence[Command], planned: Outcome, span: experts.Span | None = None
) -> Iterator[Finding]:
    script = script_of(found, planned)
    for traps in (order, nics, devices):
        yield from traps.findings(script)
    if span:
        yield from experts.segment_findings(script, span)


def _manifest(text: str, planned: Outcome, span: experts.Span | None) -> Iterator[Finding]:
    for root in manifests.objects(text):
        templates = list(manifests.pod_templates(root))
        yield from kueue.findings(root, templates, span)
        containers = [
            one for each in templates for one in each[0].at("spec", "containers").children()
        ]
        for container in containers or [root.at("spec", "trainer")]:
            yield from _commands(
                manifests.container_commands(container, root.at("kind").text), planned
            )
        yield from order.elastic_findings(root, planned)
