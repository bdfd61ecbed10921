"""A serving decision in words."""

from rankplan.search.common import counted
from rankplan.spec.job import Job, Serving
from rankplan.spec.plan import Answer, FailureDomain, Reason, ServingCandidate

CONSTRAINTS = {
    "does_not_fit": "fit",
    "collective_floor": "the collective floor",
    "too_few_replicas": "failure isolation",
    "pipeline_unmeasured": "an unmeasured pipeline",
    "will_not_start": "what the engine will start",
    "tp_crosses_nodes": "keeping TP inside a node",
    "context_parallel_unneeded": "the rule against needless CP",
}

Candidates = list[ServingCandidate]


def _codes(candidate: ServingCandidate) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason.code for reason in candidate.reasons))


def _unpipelined(candidates: Candidates) -> Candidates:
    """The layouts with the fewest stages, by TP: those that a review compares."""
    fewest = min(each.pp for each in candidates)
    shallow = [each for each in candidates if each.pp == fewest]
    allowed = [c for c in shallow if not {"will_not_start", "tp_crosses_nodes"} & set(_codes(c))]
    return sorted(allowed or shallow, key=lambda each: each.tp)


def _smallest_fit(candidates: Candidates) -> ServingCandidate | None:
    return next((each for each in _unpipelined(candidates) if each.fits), None)


def _best_pipeline(candidates: Candidates) -> ServingCandidate | None:
    return next((each for each in candidates if each.fits and each.pp > 1), None)


def binding_constraints(candidates: Candidates) -> tuple[str, ...]:
    """Fit rules out the smaller TPs; what then stops the smallest that fits binds with it."""
    if candidates[0].passes:
        return ()
    smallest = _smallest_fit(candidates)
    if smallest is None:
        pipeline = _best_pipeline(candidates)
        return ("does_not_fit", *(_codes(pipeline) if pipeline else ()))
    forced = smallest is not _unpipelined(candidates)[0]
    return ("does_not_fit",) * forced + _codes(smallest)


def _what_binds(candidates: Candidates) -> str:
    plain, smallest = _unpipelined(candidates), _smallest_fit(candidates)
    if smallest is None:
        largest = plain[-1]
        return (
            f"Fit: even TP {largest.tp} × PP {largest.pp} needs {largest.weight_gib_per_gpu:.2f} "
            "GiB of weights a GPU, more than the reserve leaves."
        )
    forced = smallest is not plain[0]
    if smallest.passes:
        if forced:
            return f"Fit: it rules out every TP below {smallest.tp}, which breaks nothing else."
        return f"None: TP {smallest.tp} fits and breaks no objective."
    names = " and ".join(CONSTRAINTS.get(code, code) for code in _codes(smallest))
    why = " ".join(reason.message for reason in smallest.reasons)
    if forced:
        return f"Fit forces TP {smallest.tp}, which then fails on {names}. {why}"
    return f"TP {smallest.tp} fits, but fails on {names}. {why}"


def five_questions(job: Job, candidates: Candidates) -> tuple[Answer, ...]:
    plain, smallest = _unpipelined(candidates), _smallest_fit(candidates)
    usable = f"{max(job.hardware.gpu.memory_gib - plain[0].reserve_gib, 0):.2f} GiB usable"

    def weights(candidate: ServingCandidate) -> str:
        return f"{candidate.weight_gib_per_gpu:.2f} GiB a GPU, with {usable}"

    subject = candidates[0] if candidates[0].passes else smallest
    below = [each for each in plain if subject is None or each.tp < subject.tp]
    if below:
        verdict, next_smaller = ("Yes" if below[-1].fits else "No"), below[-1]
        first = f"{verdict}: TP {next_smaller.tp} needs {weights(next_smaller)}."
    else:
        first = "There is none: no smaller TP is a candidate."
    shown = smallest or _best_pipeline(candidates)
    if shown is None:
        second, third, fourth = "None fits.", "None.", "There is no such layout."
    else:
        stages = f", with PP {shown.pp}" if shown.pp > 1 else ""
        second = f"TP {shown.tp}{stages}: {weights(shown)}."
        third = counted(shown.replicas, "replica")
        third += f", with {counted(shown.unused_gpus, 'GPU')} unused." if shown.unused_gpus else "."
        fourth = {
            "inter_node": "Yes: its TP or CP groups span nodes.",
            "pipeline_across_nodes": "Yes, between stages; each TP group stays in its node.",
        }.get(shown.domain, "No.")
    return (
        Answer("Does the next smaller TP fit?", first),
        Answer("What is the smallest TP that fits?", second),
        Answer("How many replicas does that leave?", third),
        Answer("Does that layout cross a node?", fourth),
        Answer("Which constraint decides the answer?", _what_binds(candidates)),
    )


def unjudged(job: Job, serving: Serving) -> tuple[Reason, ...]:
    """Objectives that nothing here can judge. They are listed, and fail no layout."""
    objective, found = serving.objective, []
    for code, limit_ms in (("ttft", objective.ttft_ms), ("tpot", objective.tpot_ms)):
        if limit_ms:
            message = (
                f"{code.upper()} within {limit_ms:g} ms: latency is not predicted; run a load test."
            )
            found.append(Reason(code, message))
    if objective.collective_floor_ms and None in (job.model.layers, job.model.hidden_size):
        message = (
            f"A collective floor below {objective.collective_floor_ms:g} ms: it needs "
            "model.layers and model.hidden_size."
        )
        found.append(Reason("collective_floor", message))
    return tuple(found)


def _isolation(domains: tuple[FailureDomain, ...]) -> str:
    nodes = len(domains[0].gpus)
    where = "inside one node" if nodes == 1 else f"on {nodes} nodes"
    if len(domains) == 1:
        return f"Its one replica, {where}, is one failure domain: the loss of any GPU stops it."
    return f"Each replica is its own failure domain, {where}."


def rationale(
    serving: Serving,
    candidates: Candidates,
    measure: ServingCandidate | None,
    domains: tuple[FailureDomain, ...],
) -> str:
    top = candidates[0]
    if not top.passes:
        words = f"No layout passes. {_what_binds(candidates)}"
        if measure:
            words += (
                f" {measure.layout.label} fits and fails only for want of a measurement, so it "
                f"is placed for you to measure. {_isolation(domains)}"
            )
        return words
    passing = sum(each.passes for each in candidates)
    among = f"has the most replicas of the {passing} layouts that pass"
    words = f"It {among if passing > 1 else 'is the only layout that passes'}. Its weights fit"
    limit_ms = serving.objective.collective_floor_ms
    if limit_ms and top.tp > 1 and top.decode_collective_floor_ms is not None:
        words += f", and its decode collective floor is below the objective of {limit_ms:g} ms"
    return f"{words}. {_isolation(domains)}"
