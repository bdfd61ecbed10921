"""LeaderWorkerSets whose groups are the plan's replicas, and a Service for their leaders."""

from rankplan.launch.flags import flag_name
from rankplan.launch.launchers.kubernetes import pods
from rankplan.launch.launchers.kubernetes.documents import Document, manifest
from rankplan.launch.launchers.kubernetes.spread import Selector, Spread, spread_of
from rankplan.launch.program import LEADER, NODE_RANK, RENDEZVOUS, Program, Replica, Variable
from rankplan.spec.job import Launch
from rankplan.spec.node_labels import HOSTNAME_LABEL

_SERVES = "rankplan/serves"  # on leaders, with the job's name


def write(replicas: tuple[Replica, ...], launch: Launch) -> dict[str, str]:
    first, name = replicas[0], pods.object_name(launch.name)
    spread = spread_of(first.outcome, launch)
    alike: dict[tuple[Selector, tuple[int, ...]], list[Replica]] = {}
    for replica, selector in zip(replicas, spread.selectors, strict=True):
        shape = tuple(len(server.host.gpus) for server in replica.servers)
        alike.setdefault((selector, shape), []).append(replica)
    sets = [
        {
            "apiVersion": "leaderworkerset.x-k8s.io/v1",
            "kind": "LeaderWorkerSet",
            "metadata": pods.metadata(
                f"{name}-{at}" if len(alike) > 1 else name, launch, queued=True
            ),
            "spec": _spec(members, key[0], spread, launch),
        }
        for at, (key, members) in enumerate(alike.items())
    ]
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": pods.metadata(f"{name}-api", launch),  # the set's own Service takes its name
        "spec": {
            "selector": {_SERVES: name},
            "ports": [{"name": "http", "port": first.port, "targetPort": "http"}],
        },
    }
    remarks = [
        f"{first.layout}, as planned by rankplan. Start it with: "
        "kubectl apply -f leaderworkerset.yaml",
        f"The flags were checked against {first.head.checked_against}.",
        *(
            f"Pods wait for {each.name}, {each.meaning}. Set launch.model_path, or put that key "
            f"in a ConfigMap named {name}."
            for each in _awaited(first.head)
        ),
        *spread.notes,
    ]
    return {"leaderworkerset.yaml": manifest(remarks, [*sets, service])}


def _spec(members: list[Replica], selector: Selector, spread: Spread, launch: Launch) -> Document:
    first, name = members[0], pods.object_name(launch.name)
    placing = {"nodeSelector": dict(selector)}
    apart = (
        [] if launch.queue else [_apart(key, name) for key in (spread.over, HOSTNAME_LABEL) if key]
    )
    head = _pod(members, launch, leads=True) | placing | {"topologySpreadConstraints": apart}
    annotations = _packing(spread) if first.follower else {}
    leader = {"metadata": {"labels": {_SERVES: name}, "annotations": annotations}, "spec": head}
    templates = {"workerTemplate": leader}
    if first.follower:
        near = _near_leader(spread.pack) if spread.pack and not launch.queue else None
        spec = _pod(members, launch, leads=False) | placing | {"affinity": near}
        worker = {"metadata": {"annotations": annotations}, "spec": spec}
        templates = {"leaderTemplate": leader, "workerTemplate": worker}
    group = {"size": len(first.servers), "restartPolicy": "RecreateGroupOnPodRestart"}
    return {"replicas": len(members), "leaderWorkerTemplate": group | templates}


def _pod(members: list[Replica], launch: Launch, *, leads: bool) -> Document:
    first, hardware = members[0], members[0].outcome.job.hardware
    program = first.head if leads or first.follower is None else first.follower
    words = pods.command_words(program, _spelt(first))
    hosts = [server.host for replica in members for server in replica.servers]
    name = pods.object_name(launch.name)
    awaited = [
        {"name": each.name, "valueFrom": {"configMapKeyRef": {"name": name, "key": each.name}}}
        for each in _awaited(program)
    ]
    # No Service reaches a server that listens on loopback.
    listen = ["--host", "0.0.0.0"] if leads and "--host" not in map(flag_name, words) else []
    container: Document = {
        "command": [*pods.without_unset(program), *words, *listen],
        "env": [*pods.variables((*pods.shared_env(hosts, hardware), *program.env)), *awaited],
    }
    if leads:
        probe = {"httpGet": {"path": "/health", "port": "http"}, "timeoutSeconds": 10}
        container["ports"] = [{"name": "http", "containerPort": first.port}]
        container["readinessProbe"] = probe
    servers = first.servers[:1] if leads else first.servers[1:]
    return pods.pod_spec(container, max(len(each.host.gpus) for each in servers), hardware, launch)


def _spelt(replica: Replica) -> dict[Variable, str]:
    return {
        LEADER: "$(LWS_LEADER_ADDRESS)",
        RENDEZVOUS: f"$(LWS_LEADER_ADDRESS):{replica.rendezvous_port}",
        NODE_RANK: "$(LWS_WORKER_INDEX)",
    }


def _awaited(program: Program) -> list[Variable]:
    """The variables that neither the controller nor launch.env sets."""
    known = {LEADER.name, RENDEZVOUS.name, NODE_RANK.name, *dict(program.env)}
    return [each for each in program.variables if each.name not in known]


def _packing(spread: Spread) -> dict[str, str]:
    if spread.pack is None:
        return {}
    mode = "required" if spread.required else "preferred"
    return {
        f"{pods.KUEUE}podset-{mode}-topology": spread.pack,
        f"{pods.KUEUE}podset-group-name": "replica",
    }


def _apart(label: str, name: str) -> Document:
    return {
        "maxSkew": 1,
        "topologyKey": label,
        "whenUnsatisfiable": "ScheduleAnyway",  # a full leaf must not hold a replica back
        "labelSelector": {"matchLabels": {_SERVES: name}},
    }


def _near_leader(label: str) -> Document:
    """Only preferred: without Kueue, a leader may land where its workers have no room."""
    group = "leaderworkerset.sigs.k8s.io/group-key"
    term = {
        "topologyKey": label,
        "labelSelector": {"matchExpressions": [{"key": group, "operator": "Exists"}]},
        "matchLabelKeys": [group],
    }
    wish = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}}
