"""The section of the accuracy page on training with experts."""

import json

from accuracy_parts import Report, cell, errors_of, percent, range_of, ranges_table, table
from accuracy_training import (
    RANGE_NAMES,
    TIME,
    calibrated,
    good_for,
    in_one_sweep,
    left_out,
    scored_runs,
)
from training_time import EXPERT_RUNS

LEFT_OUT = "fit/training_experts_left_out.json"


def scored(shared):
    return scored_runs(shared, EXPERT_RUNS)


def report_of(rows, scores, left_out_s):
    ratio = {row["id"]: row["step_time_s"] / left_out_s[row["id"]] for row in rows}
    lines = []
    for source in (*sorted(scores.keys() - {"all"}), "all"):
        unseen = [ratio[row["id"]] for row in rows if source in (row["dataset"], "all")]
        figures = scores[source]
        verdicts = (cell(figures, name) for name in ("regret", "ran, called fit", "refused"))
        lines.append(
            [source, len(unseen), cell(figures, *TIME), percent(*errors_of(unseen)), *verdicts]
        )
    _, pairs, weights = calibrated(good_for(rows, "rank"), ratio, in_one_sweep)
    ranges = {
        "step_time": range_of(list(ratio.values())),
        "same_sweep": range_of(pairs, weights),
        "difference": range_of(pairs, weights, shares=(0.25, 0.75)),
    }
    header = ("source", "runs", "step time", "left out", "regret", "ran, called fit", "refused")
    blocks = {
        "training-experts-sources": table(header, lines),
        "training-experts-ranges": ranges_table(ranges, RANGE_NAMES),
    }
    return Report(blocks, ranges, {LEFT_OUT: json.dumps(left_out_s, indent=0) + "\n"})


def report(shared):
    return report_of(*scored(shared), left_out(shared, EXPERT_RUNS))
