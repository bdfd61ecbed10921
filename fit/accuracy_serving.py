"""The serving section of the accuracy page."""

import json
from typing import NamedTuple

import serving_experts
from accuracy_parts import Report, cell, errors_of, percent, range_of, ranges_table, scatter, table
from scorer import load_scorer
from serving_latency import Runs, fit_all_reduce, left_out_predictions

PLOT = "docs/accuracy-serving.svg"
LEFT_OUT = "fit/serving_left_out.json"  # kept, as the fits are too slow for a test to repeat
COLUMNS = {"ttft": "ttft_ms", "tpot": "tpot_ms", "throughput": "output_tokens_per_s"}
NAMES = {"ttft": "TTFT", "tpot": "TPOT", "throughput": "peak throughput"}
SIZES = ("kv_cache_tokens", "weight_gib_per_gpu")
VERDICTS = ("regret", "ran, called fit", "refused")


class Target(NamedTuple):
    name: str
    bound: float | None  # in percent; None for a figure that is only reported
    peer: str = ""  # as published with the measurements
    at_least: bool = False

    def verdict(self, figure):
        if self.bound is None:
            return "", ""
        met = figure >= self.bound if self.at_least else figure <= self.bound
        return f"{'≥' if self.at_least else '≤'} {self.bound:g}%", "met" if met else "**missed**"


TARGETS = {
    "tpot_ms median": Target("TPOT, median error", 4, "aiconfigurator 11.9%"),
    "tpot_ms left out": Target("TPOT, each model left out", 8),
    "ttft_ms median": Target("TTFT, median error", 20, "aiconfigurator 48%"),
    "ttft_ms left out": Target("TTFT, each model left out", None),
    "output_tokens_per_s median": Target("peak throughput, median error", 8),
    "output_tokens_per_s left out": Target("peak throughput, each model left out", None),
    "regret": Target("regret", 1.5, "aiconfigurator 1.4%"),
    "kv_cache_tokens median": Target("cache tokens, median error", 1, "llm-d-planner 7.8%"),
    "weight_gib_per_gpu median": Target("weights, median error", 0.5, "llm-d-planner 0.8%"),
    "ran, called fit": Target("ran, called fit", 99, at_least=True),
    "refused": Target("refused", 0),
}


EXPERT_TARGETS = {key: Target(target.name, None) for key, target in TARGETS.items()} | {
    "tpot_ms median": Target("TPOT, median error", 7, "aiconfigurator 6%"),
    "refused": TARGETS["refused"],
}


class Scored(NamedTuple):
    runs: list[dict]  # each with its `predicted`
    run_scores: dict[str, dict[str, float]]  # by data set, and under "all"
    logs: list[dict]
    log_scores: dict[str, dict[str, float]]


def _is_dense(config):
    return not any("expert" in key for key in json.loads(config.read_text("utf-8")))


def scored(shared, experts=False):
    """The timed runs and start-up logs of one kind of model, with the scorer's figures."""
    score = load_scorer(shared)
    measurements = serving_experts.MEASUREMENTS if experts else "serving.csv"
    runs = score.read_rows(shared / "measurements" / measurements)
    logs = score.read_rows(shared / "measurements/kv-cache.csv")
    logs = [row for row in logs if _is_dense(score.MODELS / row["model"]) != experts]
    return Scored(runs, score.score(runs), logs, score.score(logs))


def ratios(runs, column, left_out):
    """Measured over predicted."""
    return [row[column] / left_out[row["id"]][column] for row in runs if column in row]


def headline(found, left_out):
    """The figure for each target. A verdict is the worse of the two tables'."""
    runs, logs = found.run_scores["all"], found.log_scores["all"]
    figures = runs | logs
    for column in COLUMNS.values():
        figures[f"{column} left out"] = errors_of(ratios(found.runs, column, left_out))[0]
    figures["ran, called fit"] = min(runs["ran, called fit"], logs["ran, called fit"])
    figures["refused"] = max(runs["refused"], logs["refused"])
    return {key: figures[key] for key in TARGETS}


def against_targets(figures, targets=TARGETS):
    lines = [
        [target.name, f"{figures[key]:.2f}%", *target.verdict(figures[key]), target.peer]
        for key, target in targets.items()
    ]
    return table(("figure", "rankplan", "target", "result", "peer"), lines)


def _errors(figures, columns):
    return [cell(figures, f"{column} median", f"{column} p90") for column in columns]


def _by_source(rows, scores, columns, verdicts):
    lines = []
    for source in (*sorted(scores.keys() - {"all"}), "all"):
        count, figures = sum(source in (row["dataset"], "all") for row in rows), scores[source]
        judged = [cell(figures, name) for name in verdicts]
        lines.append([source, count, *_errors(figures, columns), *judged])
    return lines


def _by_model(runs, left_out):
    lines = []
    for model in (*sorted({row["model"] for row in runs}), "all"):
        own = [row for row in runs if model in (row["model"], "all")]
        found = (ratios(own, column, left_out) for column in COLUMNS.values())
        errors = [percent(*errors_of(each)) if each else "" for each in found]
        lines.append([model.removesuffix(".json"), len(own), *errors])
    return table(("model left out", "runs", *NAMES.values()), lines)


def _plot(runs):
    series = {}
    for row in runs:
        if "tpot_ms" in row and (predicted_ms := row["predicted"].get("tpot_ms")):
            name = f"{row['model'].removesuffix('.json')} on {row['engine']}"
            series.setdefault(name, []).append((row["tpot_ms"], predicted_ms))
    return scatter(dict(sorted(series.items(), key=lambda each: -len(each[1]))), "TPOT, ms")


def _blocks(found, left_out, targets):
    """The tables of one kind of model, and its ranges."""
    ranges = {key: range_of(ratios(found.runs, name, left_out)) for key, name in COLUMNS.items()}
    blocks = {
        "targets": against_targets(headline(found, left_out), targets),
        "sources": table(
            ("source", "runs", *NAMES.values(), *VERDICTS),
            _by_source(found.runs, found.run_scores, COLUMNS.values(), VERDICTS),
        ),
        "cache": table(
            ("source", "logs", "cache tokens", "weights", *VERDICTS[1:]),
            _by_source(found.logs, found.log_scores, SIZES, VERDICTS[1:])[:-1],
        ),
        "left-out": _by_model(found.runs, left_out),
        "ranges": ranges_table(ranges, NAMES),
    }
    return blocks, ranges


def report_of(dense, sparse, left_out):
    blocks, ranges = _blocks(dense, left_out, TARGETS)
    expert_blocks, expert_ranges = _blocks(sparse, left_out, EXPERT_TARGETS)
    named = {f"serving-{name}": text for name, text in blocks.items()}
    named |= {f"serving-expert-{name}": text for name, text in expert_blocks.items()}
    ranges |= {f"expert_{key}": ends for key, ends in expert_ranges.items()}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in left_out.items())
    return Report(named, ranges, {PLOT: _plot(dense.runs), LEFT_OUT: f"{{\n{lines}\n}}\n"})


def report(shared):
    dense, sparse = scored(shared), scored(shared, experts=True)
    predicted = left_out_predictions(Runs(shared), fit_all_reduce(shared))
    predicted |= left_out_predictions(serving_experts.runs_of(shared), {})
    left_out = {
        row["id"]: {
            column: float(f"{predicted[row['id']][column]:.5g}")
            for column in COLUMNS.values()
            if column in row
        }
        for row in dense.runs + sparse.runs
    }
    return report_of(dense, sparse, left_out)
