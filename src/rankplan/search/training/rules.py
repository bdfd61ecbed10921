"""What a framework refuses to start, as a mask over layouts and a sentence for each."""

import numpy as np
from msgspec.structs import asdict

from rankplan.cost.training.case import Case, Layouts
from rankplan.spec.frameworks import rank_order
from rankplan.spec.layout import AXES
from rankplan.spec.placement import Bools
from rankplan.spec.value import Value


class Rule(Value, frozen=True, eq=False):
    broken: Bools
    message: str  # may name the fields of a Layout in braces


def _model_rules(case: Case, layouts: Layouts) -> list[Rule]:
    shape, tp = case.shape, layouts.tp
    return [
        Rule(shape.heads % tp > 0, f"TP {{tp}} does not divide the {shape.heads} heads."),
        Rule(
            (shape.heads % tp == 0) & (shape.kv_heads % tp > 0),
            f"TP {{tp}} does not divide the {shape.kv_heads} KV heads.",
        ),
        Rule(shape.ffn_size % tp > 0, f"TP {{tp}} does not divide the MLP's {shape.ffn_size}."),
        Rule(
            layouts.pp * layouts.virtual_stages > shape.layers + 2 * (layouts.virtual_stages > 1),
            f"The model's {shape.layers} layers are too few for PP {{pp}} with "
            "{virtual_stages} virtual stages.",
        ),
    ]


def _batch_rules(case: Case, layouts: Layouts) -> list[Rule]:
    batch, length = case.training.global_batch, case.training.sequence_length
    interleaved, with_cp = layouts.virtual_stages > 1, layouts.cp > 1
    ring = case.framework.context_exchange == "ring"
    return [
        Rule(
            batch % (layouts.dp * layouts.micro_batch) > 0,
            f"The global batch of {batch} does not divide by DP {{dp}} × micro-batch "
            "{micro_batch}.",
        ),
        Rule(interleaved & (layouts.pp == 1), "Virtual stages need a pipeline."),
        Rule(
            interleaved & (case.micro_batches(layouts) % layouts.pp > 0),
            "An interleaved schedule needs the micro-batches to be a multiple of PP {pp}.",
        ),
        Rule(
            with_cp & (length % (layouts.cp * (2 if ring else 1)) > 0),
            f"The sequence of {length} tokens does not divide evenly over CP {{cp}}.",
        ),
        Rule(
            with_cp & (not ring) & (case.shape.heads % (layouts.tp * layouts.cp) > 0),
            f"All-to-all CP needs TP {{tp}} × CP {{cp}} to divide the {case.shape.heads} heads.",
        ),
        Rule(
            with_cp & ring & (not case.training.flash_attention), "Ring CP needs flash attention."
        ),
        Rule(
            layouts.sequence_parallel & (length % (layouts.tp * layouts.cp) > 0),
            f"Sequence parallelism needs TP {{tp}} × CP {{cp}} to divide {length} tokens.",
        ),
    ]


def _framework_rules(case: Case, layouts: Layouts) -> list[Rule]:
    framework, name = case.framework, case.training.framework
    has_zero = np.isin(layouts.zero, framework.zero_stages)
    return [
        *(
            Rule(getattr(layouts, axis) > 1, f"{name} has no {axis.upper()}.")
            for axis in AXES
            if axis not in framework.axes
        ),
        Rule(
            (layouts.zero >= 2) & (rank_order(case.training) != framework.order),
            f"{name} has ZeRO {{zero}} only in its default rank order.",
        ),
        Rule(
            (layouts.cp > 1) & (layouts.pp > 1) & (rank_order(case.training) != framework.order),
            f"{name} joins CP with a pipeline only in its default rank order.",
        ),
        Rule(~has_zero, f"{name} has no ZeRO {{zero}}."),
        Rule(
            has_zero & (layouts.pp > 1) & ~np.isin(layouts.zero, framework.zero_stages_with_pp),
            f"{name} cannot join ZeRO {{zero}} with a pipeline.",
        ),
        Rule(
            (layouts.virtual_stages > 1) & (not framework.interleaves),
            f"{name} has no virtual stages.",
        ),
        Rule(
            layouts.sequence_parallel & (layouts.tp > 1) & (not framework.sequence_parallel),
            f"{name} has no sequence parallelism.",
        ),
    ]


def start_rules(case: Case, layouts: Layouts) -> list[Rule]:
    kinds = (_model_rules, _batch_rules, _framework_rules)
    return [rule for kind in kinds for rule in kind(case, layouts)]


def start_faults(rules: list[Rule], layouts: Layouts, row: int) -> list[str]:
    broken = [rule for rule in rules if rule.broken[row]]
    return [rule.message.format(**asdict(layouts.at(row))) for rule in broken]
