"""Latency and throughput of one replica under continuous batching, in a closed loop.

A fixed number of requests is in flight, and each is replaced when it ends. Figures are means.
"""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.serving.engines import engine_limits
from rankplan.cost.serving.floor import pipeline_utilization
from rankplan.cost.serving.replica import Replica
from rankplan.cost.serving.step import Batch, mean_context_tokens, step_parts_s, step_s
from rankplan.spec.value import Value
from rankplan.units import MS


class Load(Value, frozen=True, kw_only=True):
    concurrency: Num  # requests in flight
    running: Num  # those of them that have room in the cache; the others queue
    ttft_s: Num
    tpot_s: Num
    decode_parts_s: dict[str, Num]  # the rest of TPOT is other requests' prefills
    requests_per_s: Num
    output_tokens_per_s: Num


def most_concurrency(replica: Replica) -> Num:
    """As many requests as the cache and the engine's batch limit hold."""
    held = mean_context_tokens(replica, replica.constants["reserved_output_share"])
    sequences = engine_limits(replica.serving, replica.gpu)[1] * replica.layout.pp
    sequences = sequences * replica.attention_dp
    return np.clip(replica.cache_tokens / held, 1, sequences)


def at_concurrency(replica: Replica, concurrency: Num) -> Load:
    tuned, pp, answer = replica.constants, replica.layout.pp, replica.serving.output_tokens.mean
    running = np.clip(concurrency, 1, most_concurrency(replica))
    # A pipeline keeps a batch on each stage, and a full one moves at its longest stage's pace.
    batches = np.minimum(running, pp)
    uneven = np.ceil(replica.shape.layers / pp) * batches / replica.shape.layers
    decoding, pace = running / batches, np.maximum(uneven, 1)
    parts_s = {k: pace * s for k, s in step_parts_s(replica, Batch(decoding=decoding)).items()}
    decode_s = sum(parts_s.values())
    # When more than one request ends in a step, their successors are prefilled together.
    together = np.maximum(decoding / answer, 1)
    mixed_s = pace * step_s(replica, Batch(decoding=decoding, prompts=together))
    prefill_s = (mixed_s - decode_s) / together

    # Another request's prefill holds up one stage at a time, and leaves bubbles behind it.
    others_s = (
        (running - 1) * prefill_s / pp / pipeline_utilization(pp, replica.serving.micro_batches)
    )
    tpot_s = decode_s + (1 - tuned["bunched_share"]) * others_s / np.maximum(answer - 1, 1)
    first_s = (
        tuned["request_ms"] * MS
        + tuned["steps_to_first_token"] * decode_s
        + (1 + (tuned["prefills_to_first_token"] - 1) * (1 - 1 / running)) * prefill_s
        + tuned["bunched_share"] * others_s
    )
    served_s = prefill_s + others_s + answer * decode_s
    requests_per_s = np.minimum(concurrency, running) / served_s
    return Load(
        concurrency=concurrency,
        running=running,
        ttft_s=first_s + np.maximum(concurrency - running, 0) / requests_per_s,  # Little's law
        tpot_s=tpot_s,
        decode_parts_s=parts_s,
        requests_per_s=requests_per_s,
        output_tokens_per_s=requests_per_s * answer,
    )
