"""The NIC list, and the switches that turn NCCL's fast paths off."""

import re
from collections.abc import Iterator

from rankplan.hostlist import natural_key
from rankplan.spec.findings import Finding, Severity
from rankplan.spec.plan import Outcome
from rankplan.verify.options import Setting
from rankplan.verify.scripts.calls import Script, family, variable
from rankplan.verify.shell import Command

_HCA = "NCCL_IB_HCA"
_LOCAL_RANK = re.compile(r"(?i)LOCAL_?(?:RANK|ID)")
_TASK_RANK = re.compile(r"\b(?:RANK|SLURM_PROCID|OMPI_COMM_WORLD_RANK|PMIX?_RANK)\b")


def varies_by_rank(setting: Setting, command: Command) -> bool:
    if setting.known:
        return False
    if _LOCAL_RANK.search(setting.text):
        return True
    if any(call.name in ("torchrun", "deepspeed", "vllm") for call in family(command)):
        return False  # one task is a whole node
    own = variable(command, "LOCAL_RANK") or variable(command, "RANK")
    counters = set(re.findall(r"\$\{?(\w+)", own.text)) if own else set()
    return bool(_TASK_RANK.search(setting.text) or counters & set(re.findall(r"\w+", setting.text)))


def findings(script: Script) -> Iterator[Finding]:
    several = script.nodes > 1
    by_rank: set[str] = set()
    for command in script.launches:
        yield from _switched_off(command, script)
        if not (nics := variable(command, _HCA)):
            continue
        if variable(command, "LOCAL_RANK"):
            by_rank.add(nics.text)
        if varies_by_rank(nics, command) or len(by_rank) > 1:
            message = (
                f"{_HCA} differs between a node's ranks. NCCL's rings use other GPUs' "
                "NICs, and can fail to form."
            )
            severity: Severity = "fault" if several else "caution"
            yield nics.finding("nic_list_per_rank", severity, message, _fix(script.planned))
        elif not nics.known:
            yield nics.unresolved(_HCA)
        elif several:
            yield from _listed(nics, script.planned)


def _planned_nics(planned: Outcome) -> list[str]:
    """Those of the host that uses fewest."""
    hosts = [{each.nic for each in host if each.nic} for host in planned.bindings]
    fewest = min(hosts or [set()], key=len)
    return sorted(fewest, key=natural_key)


def _fix(planned: Outcome) -> str:
    names = ",".join(_planned_nics(planned)) or "NAME,NAME,..."
    return f"Give every rank the same exact list of all compute NICs: {_HCA}='={names}'."


def _listed(nics: Setting, planned: Outcome) -> Iterator[Finding]:
    excludes, exact = nics.text.startswith("^"), nics.text.lstrip("^").startswith("=")
    names = {each.partition(":")[0] for each in nics.text.lstrip("^=").split(",")[:64] if each}
    types = planned.job.hardware.cluster.node_types
    present = {nic for each in types for nic in each.nics or ()}
    compute = {nic for each in types for gpu in each.gpus for nic in gpu.nearest_nics}
    chosen = present & names if exact else {nic for nic in present if nic.startswith(tuple(names))}
    harmful = (chosen - names) & compute if excludes else chosen - names - compute
    fix = _fix(planned)
    if harmful and compute:
        caught = ", ".join(sorted(harmful, key=natural_key))
        effect = (
            f"excludes {caught}, which GPUs need"
            if excludes
            else f"selects {caught}, which no GPU is nearest to"
        )
        message = f"Without a leading =, {_HCA} holds prefixes, so it also {effect}."
        yield nics.finding(
            "nic_prefix_match", "fault" if names & present else "caution", message, fix
        )
    elif not present and not exact and (short := sorted(n for n in names if n.endswith("_1"))):
        first = Setting(short[0], nics.line).shown
        message = (
            f"Without a leading =, {first} also matches {first}0 to {first}9, where a "
            "node has them."
        )
        yield nics.finding("nic_prefix_match", "caution", message, fix)
    if excludes:
        return
    wanted = len(_planned_nics(planned))
    if present and not chosen:
        message = f"{_HCA} matches none of the NICs in the job's description of a node."
        yield nics.finding("nic_not_found", "fault", f"{message} NCCL falls back to TCP.", fix)
    elif len(chosen) == 1 and wanted > 1:
        message = f"{_HCA} leaves one NIC for the whole node, where the plan uses {wanted}."
        yield nics.finding("one_nic_per_node", "fault", message, fix)
    elif present and len(chosen) < wanted:
        message = f"{_HCA} leaves {len(chosen)} NICs for a node, where the plan uses {wanted}."
        yield nics.finding("few_nics_per_node", "caution", message, fix)
    elif not present and len(names) == 1 and re.search(r"_\d+$", min(names)):
        message = f"{_HCA} names one NIC for the whole node, which loses bandwidth if it has more."
        yield nics.finding("one_nic_per_node", "caution", message, fix)


def _switched_off(command: Command, script: Script) -> Iterator[Finding]:
    paths = (
        ("NCCL_P2P_DISABLE", "NVLink", script.planned.job.hardware.island_gpus > 1),
        ("NCCL_IB_DISABLE", "InfiniBand and RoCE", script.nodes > 1),
    )
    for name, path, used in paths:
        if used and (switch := variable(command, name)) and switch.number == 1:
            message = f"{name}=1 keeps NCCL off {path}, so the plan's link speeds may not hold."
            yield switch.finding("fast_path_off", "caution", message, f"Remove {name}.")
