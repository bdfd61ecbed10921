"""Whether a name in a load test means the job's model."""

import re

from rankplan.spec.job import Job

# Words that leave a model's sizes, and so its speed, as they are.
_VARIANTS = frozenset({"meta", "instruct", "chat", "it", "hf", "base"})
_SAYS_NOTHING = frozenset(
    {"model", "models", "weights", "checkpoint", "final", "latest", "main", "master", "default"}
    | {"config", "inline", "step", "v"}
)
_SNAPSHOT = r"models--[^/]+?--([^/]+)/snapshots/([0-9a-f]{40})"
_COMMIT = r"[0-9a-f]{7,40}"


def known_names(job: Job) -> tuple[str, ...]:
    path = job.launch.model_path if job.launch else None
    names = (job.model.hub_id, job.model.name, path, job.model.revision)
    return tuple(dict.fromkeys(filter(None, names)))


def _words(name: str, precision: str) -> tuple[str, ...]:
    """Of the last part of an id or a path. Empty if they could be any model's."""
    cached = re.search(_SNAPSHOT, name)
    last = cached[1] if cached else re.split(r"[/\\]|--", name.rstrip("/\\"))[-1]
    last = re.sub(rf"(?<![^\W_]){precision}(?![^\W_])", "", last.lower())
    words = [w for w in re.findall(r"\d+(?:\.\d+)*|[^\W\d_]+", last) if w not in _VARIANTS]
    telling = any(word.isalpha() and word not in _SAYS_NOTHING for word in words)
    return tuple(words) if telling else ()


def names_model(names: tuple[str, ...], job: Job) -> bool:
    """Whole names are compared, never parts. A snapshot must be of the job's commit."""
    revision, precision = job.model.revision or "", job.workload.precision
    commits = [found[2] for name in names if (found := re.search(_SNAPSHOT, name))]
    if commits and re.fullmatch(_COMMIT, revision):
        return any(commit.startswith(revision) for commit in commits)
    path = job.launch.model_path if job.launch else None
    if path and path.rstrip("/") in (name.rstrip("/") for name in names):
        return True
    known = {_words(name, precision) for name in known_names(job)} - {()}
    return any(_words(name, precision) in known for name in names)
