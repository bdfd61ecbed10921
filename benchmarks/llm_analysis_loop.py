"""The baseline of search.py, which runs this in llm-analysis's own environment.

Reads a line of JSON with the job and its layouts. Then each further line starts one timed pass.
"""

import json
import logging
import sys
import time

from llm_analysis import config
from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis

RECOMPUTES = {
    "none": ActivationRecomputation.NONE,
    "selective": ActivationRecomputation(1),
    "full": ActivationRecomputation.FULL,
}
MODEL = config.get_model_config_by_name("megatron-lm-175b")
GPU = config.get_gpu_config_by_name("h100-sxm-80gb")


def evaluate(train, layout):
    """Whether it got as far as a time. It asserts where it finds too little memory."""
    degrees = config.ParallelismConfig(layout["tp"], layout["pp"], layout["dp"])
    try:
        LLMAnalysis(MODEL, GPU, parallelism_config=degrees).training(
            batch_size_per_gpu=layout["micro_batch"],
            global_batch_size=train["global_batch"],
            seq_len=train["sequence_length"],
            activation_recomputation=RECOMPUTES[layout["recompute"]],
            ds_zero=DSZeRO(layout["zero"]),
        )
    except AssertionError:
        return False
    return True


def main():
    logging.disable()
    train, layouts = json.loads(sys.stdin.readline())
    layouts = [layout for layout in layouts if evaluate(train, layout)]
    for _ in sys.stdin:
        start, start_cpu = time.perf_counter(), time.process_time()
        for layout in layouts:
            evaluate(train, layout)
        spent = time.perf_counter() - start, time.process_time() - start_cpu
        print(json.dumps([len(layouts), *spent]), flush=True)


if __name__ == "__main__":
    main()
