"""A JobSet that starts one static torchrun in each pod, and a ConfigMap of its ranks' files."""

import base64
import io
import json
import zipfile
from collections.abc import Mapping

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.launch.launchers.kubernetes import pods
from rankplan.launch.launchers.kubernetes.documents import Document, manifest
from rankplan.launch.launchers.kubernetes.slices import PodOrder, pod_order, slice_words
from rankplan.launch.program import TABLE, TrainingRun, shim_words
from rankplan.launch.rank_table import rank_files, rank_table
from rankplan.spec.job import Launch

_MOST_PODS = 100_000  # of an indexed Job
_MOST_PACKED_BYTES = 1_000_000  # a ConfigMap holds 1 MiB
_MOST_PLAIN_BYTES = 150_000  # `kubectl apply` keeps a copy in an annotation of 256 KiB
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_LOOK_UP = (
    'node_rank=`sed -n "$((POD_INDEX + 1))p" "$0"` && exec torchrun --node-rank="$node_rank" "$@"'
)


def write(run: TrainingRun, launch: Launch) -> dict[str, str]:
    order, name = pod_order(run.outcome), pods.object_name(launch.name)
    sets = _pod_sets(run, order)
    looks_up = order.renumbered or len(sets) > 1
    files = rank_files(run) | {TABLE.name: _table_without_hosts(run)}
    if looks_up:
        files |= {f"{key}.txt": "".join(f"{n}\n" for n in ranks) for key, ranks in sets.items()}
    content = _content(files)
    jobs = []
    for key, node_ranks in sets.items():
        gpus = len(run.hosts[node_ranks[0]].gpus)
        container = _container(run, name, gpus, f"{key}.txt" if looks_up else None)
        spec = pods.pod_spec(container, gpus, run.outcome.job.hardware, launch)
        spec = _with_files(spec, name, packed="binaryData" in content)
        jobs.append(_job(key, len(node_ranks), _annotations(order), spec))
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": pods.metadata(name, launch, queued=True),
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {"maxRestarts": 0},
            "replicatedJobs": jobs,
        },
    }
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": pods.metadata(name, launch)}
    return {"jobset.yaml": manifest(_remarks(run, order), [jobset, head | content])}


def _remarks(run: TrainingRun, order: PodOrder) -> list[str]:
    renumbered = "Pods look their node ranks up in w.txt, so that each group is a run of pods."
    return [
        f"{run.layout}, as planned by rankplan. Start it with: kubectl create -f jobset.yaml",
        f"The flags were checked against {run.program.checked_against}.",
        *map(slice_words, order.slices),
        *([renumbered] if order.renumbered else []),
        *order.notes,
    ]


def _pod_sets(run: TrainingRun, order: PodOrder) -> dict[str, list[int]]:
    """Node ranks by set. A set's pods are all alike, so each count of GPUs needs its own."""
    by_gpus: dict[int, list[int]] = {}
    for node_rank in order.node_ranks:
        by_gpus.setdefault(len(run.hosts[node_rank].gpus), []).append(node_rank)
    if max(map(len, by_gpus.values())) > _MOST_PODS:
        raise _too_large(f"an indexed Job has at most {_MOST_PODS:,} pods")
    return {f"w{at or ''}": node_ranks for at, node_ranks in enumerate(by_gpus.values())}


def _table_without_hosts(run: TrainingRun) -> str:
    """Kueue chooses the nodes, and their names are all that would not compress."""
    record = run.outcome.record
    nameless = replace(record.placement, hosts=("pod",) * len(run.hosts))
    return rank_table(replace(run.outcome, record=replace(record, placement=nameless)))


def _content(files: Mapping[str, str]) -> Document:
    if sum(len(text.encode()) for text in files.values()) <= _MOST_PLAIN_BYTES:
        return {"data": files}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)  # with no date
    if len(packed.getvalue()) > _MOST_PACKED_BYTES:
        raise _too_large("its rank table does not fit in a ConfigMap")
    return {"binaryData": {"files.zip": base64.b64encode(packed.getvalue()).decode()}}


def _too_large(why: str) -> InputError:
    return InputError(
        f"the job is too large for Kubernetes: {why}",
        place="launch.launcher",
        remedy="Use fewer nodes, or another launcher.",
    )


def _container(run: TrainingRun, name: str, gpus: int, node_ranks_file: str | None) -> Document:
    start = ["torchrun", "--node-rank=$(POD_INDEX)"]
    if node_ranks_file:
        start = ["sh", "-c", pods.literal(_LOOK_UP), f"{pods.FOLDER}/{node_ranks_file}"]
    shimmed = replace(run.program, words=(*shim_words(any_host=True), *run.program.words))
    index = {"name": "POD_INDEX", "valueFrom": {"fieldRef": {"fieldPath": _INDEX_FIELD}}}
    return {
        "command": [
            *pods.without_unset(run.program),
            *start,
            "--rdzv-backend=static",  # c10d would sort the pods by name
            f"--nnodes={len(run.hosts)}",
            f"--nproc-per-node={gpus}",
            f"--master-addr={name}-w-0-0.{name}",
            f"--master-port={pods.literal(dict(run.program.env).get('MASTER_PORT', '29500'))}",
            *("--no-python", "python3", "-I", "-S"),
        ],
        # torchrun reads its arguments as templates too, in which $$ is one $.
        "args": [word.replace("$$", "$$$$") for word in pods.command_words(shimmed, {})],
        "env": [*pods.variables(each for each in run.program.env if each[0] != "POD_INDEX"), index],
    }


def _with_files(spec: Document, name: str, *, packed: bool) -> Document:
    (main,) = spec["containers"]
    mount = {"name": "files", "mountPath": pods.FOLDER}
    volumes: list[Document] = [{"name": "files", "configMap": {"name": name}}]
    unpack = []
    if packed:
        volumes = [
            {"name": "packed", "configMap": {"name": name}},
            {"name": "files", "emptyDir": {"medium": "Memory"}},
        ]
        unpack = [
            {
                "name": "unpack",
                "image": main["image"],
                "command": ["python3", "-m", "zipfile", "-e", "/packed/files.zip", pods.FOLDER],
                "volumeMounts": [{"name": "packed", "mountPath": "/packed"}, mount],
            }
        ]
    return spec | {
        "restartPolicy": "Never",
        "initContainers": unpack,
        "containers": [main | {"volumeMounts": [*main["volumeMounts"], mount]}],
        "volumes": [*spec["volumes"], *volumes],
    }


def _annotations(order: PodOrder) -> dict[str, str | None]:
    asked = {"podset-preferred-topology": order.preferred}
    if len(order.slices) == 1:
        asked["podset-slice-required-topology"] = order.slices[0].label
        asked["podset-slice-size"] = str(order.slices[0].pods)
    elif order.slices:
        layers = [{"topology": each.label, "size": each.pods} for each in order.slices]
        asked["podset-slice-required-topology-constraints"] = json.dumps(layers)
    return {pods.KUEUE + key: value for key, value in asked.items()}


def _job(name: str, count: int, annotations: Mapping[str, str | None], pod: Document) -> Document:
    spec = {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimit": 0,
        "template": {"metadata": {"annotations": annotations}, "spec": pod},
    }
    return {"name": name, "replicas": 1, "template": {"spec": spec}}
