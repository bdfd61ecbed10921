"""The training section of the accuracy page."""

import json

import numpy as np
from accuracy_parts import Report, cell, errors_of, percent, range_of, ranges_table, scatter, table
from scorer import load_scorer
from training_time import DENSE_RUNS, left_out_step_times

PLOT = "docs/accuracy-training.svg"
LEFT_OUT = "fit/training_left_out.json"  # kept, as the fits are too slow for a test to repeat
# Published with the measurements, each on the rows that the peer can describe.
PEERS = (
    ("Calculon", 196, "15.7 / 34.4%", "8.6%", "81%", "93%"),
    ("llm-analysis 0.2.2", 351, "16.9 / 37.3%", "41%", "99%", "72%"),
    ("a constant 45% MFU", 396, "20.8 / 41.3%", "40%", "", ""),
)
TIME = ("step_time_s median", "step_time_s p90")
MEMORY = ("memory_gib median", "memory_gib p90")
VERDICTS = ("regret", "ran, called fit", "failed, called unfit")
RANGE_NAMES = {
    "step_time": "step time",
    "same_sweep": "step time, calibrated on the same GPUs and batch",
    "other_scale": "step time, calibrated on another GPU count or batch",
    "memory": "peak memory",
    "difference": "one layout's time over another's, for half of the pairs",
}
# What a user's run shares with the job that it calibrates.
SAME_JOB = (
    *("dataset", "software", "framework", "gpu", "network_gbps_per_node", "precision"),
    *("layers", "hidden_size", "heads", "sequence_length", "flash_attention", "overlap"),
)


def scored_runs(shared, name):
    """The rows, each with its `predicted`, and the scorer's figures by data set."""
    score = load_scorer(shared)
    rows = score.read_rows(shared / "measurements" / name)
    return rows, score.score(rows)


def scored(shared):
    return scored_runs(shared, DENSE_RUNS)


def left_out(shared, name):
    return {key: float(f"{s:.5g}") for key, s in left_out_step_times(shared, name).items()}


def good_for(rows, word, column="step_time_s"):
    return [row for row in rows if column in row and word in row["score"].split()]


def calibrated(rows, ratio, helps):
    """Measured over predicted for each run, once calibrated by each other run that `helps` it.

    Gives the ratios before, those after, and weights under which every run counts once.
    """
    before, after, weights = [], [], []
    for row in rows:
        others = [ratio[other["id"]] for other in rows if other is not row and helps(other, row)]
        if others:
            before.append(ratio[row["id"]])
            after += [ratio[row["id"]] / other for other in others]
            weights += [1 / len(others)] * len(others)
    return before, after, weights


def in_one_sweep(one, other):
    return one["group"] == other["group"]


def at_another_scale(one, other):
    scaled = one["gpus"] != other["gpus"] or one["global_batch"] != other["global_batch"]
    return scaled and all(one.get(key) == other.get(key) for key in SAME_JOB)


def _against_peers(timed, figures, ratio):
    own = ["**rankplan**", len(timed), cell(figures, *TIME)]
    own += [cell(figures, name) for name in VERDICTS]
    unseen = percent(*errors_of([ratio[row["id"]] for row in timed]))
    return table(
        ("planner", "timed runs", "step time", *VERDICTS),
        [own, ["rankplan, each source left out", len(timed), unseen, "", "", ""], *PEERS],
    )


def _by_source(rows, scores, ratio):
    lines = []
    for source in (*sorted(scores.keys() - {"all"}), "all"):
        own, figures = [row for row in rows if source in (row["dataset"], "all")], scores[source]
        unseen = [ratio[row["id"]] for row in good_for(own, "time")]
        times = [cell(figures, *TIME), percent(*errors_of(unseen)) if unseen else ""]
        verdicts = [cell(figures, name) for name in (*VERDICTS, "refused")]
        lines.append([source, len(own), *times, cell(figures, *MEMORY), *verdicts])
    header = ("source", "runs", "step time", "left out", "peak memory", *VERDICTS, "refused")
    return table(header, lines)


def _one_run(trials):
    names = {
        "same_sweep": "on the same GPUs and batch",
        "other_scale": "on another GPU count or batch",
        "rank_only": "in a sweep of tiny, launch-bound models",
    }
    lines = [
        [names[key], len(before), percent(*errors_of(before)), percent(*errors_of(after, weights))]
        for key, (before, after, weights) in trials.items()
    ]
    return table(("the one run was", "runs predicted", "error without it", "with it"), lines)


def _plot(timed):
    series = {}
    for row in timed:
        if predicted_s := row["predicted"].get("step_time_s"):
            series.setdefault(row["framework"], []).append((row["step_time_s"], predicted_s))
    return scatter(dict(sorted(series.items(), key=lambda each: -len(each[1]))), "step time, s")


def report_of(rows, scores, left_out_s):
    ratio = {r["id"]: r["step_time_s"] / left_out_s[r["id"]] for r in rows if r["id"] in left_out_s}
    timed = good_for(rows, "time")
    rank_only = [row for row in good_for(rows, "rank") if "time" not in row["score"].split()]
    trials = {
        "same_sweep": calibrated(good_for(timed, "rank"), ratio, in_one_sweep),
        "other_scale": calibrated(timed, ratio, at_another_scale),
        "rank_only": calibrated(rank_only, ratio, in_one_sweep),
    }
    same, scaled = (range_of(*trials[key][1:]) for key in ("same_sweep", "other_scale"))
    weighed = good_for(rows, "memory", "memory_gib")
    memory = np.array([r["memory_gib"] / r["predicted"]["memory_gib_per_gpu"] for r in weighed])
    ranges = {
        "step_time": range_of([ratio[row["id"]] for row in timed]),
        "same_sweep": same,
        # Runs at two scales mostly share a layout, and a plan changes that too: both errors count.
        "other_scale": tuple(np.exp([-1, 1] * np.hypot(np.log(same), np.log(scaled)))),
        "memory": range_of(memory),
        "difference": range_of(*trials["same_sweep"][1:], shares=(0.25, 0.75)),
    }
    blocks = {
        "training-peers": _against_peers(timed, scores["all"], ratio),
        "training-sources": _by_source(rows, scores, ratio),
        "training-ranges": ranges_table(ranges, RANGE_NAMES),
        "training-one-run": _one_run(trials),
    }
    files = {PLOT: _plot(timed), LEFT_OUT: json.dumps(left_out_s, indent=0) + "\n"}
    return Report(blocks, ranges, files)


def report(shared):
    return report_of(*scored(shared), left_out(shared, DENSE_RUNS))
