"""Wires the stages together. What `rankplan` itself exports is the public API."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rankplan.folder import write_folder
from rankplan.launch import check_launchable, launch_files
from rankplan.readers.job import read_job
from rankplan.readers.topology import read_cluster, read_options, split_hosts
from rankplan.report import plan_files
from rankplan.report.cluster.affinity import affinity_findings
from rankplan.search.serving.plan import plan_serving
from rankplan.search.training.plan import plan_training
from rankplan.spec.cluster import AFFINITY_PREFIX, Cluster
from rankplan.spec.job import Serving
from rankplan.spec.plan import Outcome

JobSource = str | os.PathLike[str] | Mapping[str, Any]


def plan_outcome(source: JobSource, overrides: Mapping[str, Any] | None = None) -> Outcome:
    job = read_job(source, overrides)
    if job.launch:
        check_launchable(job)
    if isinstance(job.workload, Serving):
        return plan_serving(job, job.workload)
    return plan_training(job, job.workload)


def write_outcome(outcome: Outcome, folder: str | os.PathLike[str]) -> list[Path]:
    files = plan_files(outcome)
    if outcome.job.launch and outcome.placement:
        files |= {f"launch/{name}": text for name, text in launch_files(outcome).items()}
    return write_folder(Path(folder), files)


def discover_cluster(
    paths: Sequence[str | os.PathLike[str]],
    labels: Sequence[str] = (),
    exclude: Sequence[str] = (),
    host_names: str | os.PathLike[str] | None = None,
) -> Cluster:
    options = read_options(labels, exclude, Path(host_names) if host_names else None)
    if paths:
        cluster = read_cluster([split_hosts(os.fspath(path)) for path in paths], options)
    else:
        from rankplan.readers.topology.live import discover_here

        cluster = discover_here(options)
    found = tuple(AFFINITY_PREFIX + each.message for each in affinity_findings(cluster))
    return msgspec.structs.replace(cluster, warnings=cluster.warnings + found)


def discover(*paths: str | os.PathLike[str]) -> Cluster:
    """The cluster that these topology files describe; with none, what this machine's tools show."""
    return discover_cluster(paths)


class Plan:
    """A planned job, as `plan` returns it."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def __repr__(self) -> str:
        selected = self._outcome.record.selected
        return f"<Plan: {selected.label if selected else 'nothing passes'}>"

    def to_dict(self) -> dict[str, Any]:
        """The content of parallelism-plan.json."""
        return msgspec.json.decode(msgspec.json.encode(self._outcome.record), type=dict[str, Any])

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the plan's files in place of any earlier plan's, and return their paths."""
        return write_outcome(self._outcome, folder)


def plan(job: JobSource) -> Plan:
    """Plan a job, given as a job file's path or as a mapping of its shape. Writes nothing."""
    return Plan(plan_outcome(job))
