"""The layouts that each engine refuses, beside neighbours that it starts."""

import pytest
from msgspec.structs import replace

from rankplan.readers.job import read_job
from rankplan.search.serving.rules import start_faults
from rankplan.spec.layout import Layout
from rankplan.spec.model import Quantization

# 60 heads on 20 KV heads. Five divides all but the vocabulary.
MODEL = {
    "layers": 12,
    "hidden_size": 7680,
    "heads": 60,
    "kv_heads": 20,
    "ffn_size": 12800,
    "vocab_size": 151936,
}


def faults(layout, serve=None, gpu="h100-sxm", nodes=1, model=MODEL):
    job = read_job(
        {
            "model": model,
            "cluster": {"nodes": 1, "gpus_per_node": 8, "gpu": gpu},
            "serve": {"input_tokens": 64, "output_tokens": 64} | (serve or {}),
        }
    )
    degrees = Layout(**{"tp": 1, "cp": 1, "pp": 1, "dp": 1} | layout)
    return start_faults(job.model, job.workload, degrees, nodes, job.hardware.gpu)


SGLANG, TRTLLM = {"engine": "sglang"}, {"engine": "trtllm"}
FEW_KV = {"model": MODEL | {"kv_heads": 2}}


@pytest.mark.parametrize(
    ("layout", "case", "words"),
    [
        ({"tp": 4, "pp": 5}, {}, None),
        ({"tp": 8}, {}, "60 heads"),
        ({"tp": 6}, {}, "20 KV heads"),
        ({"tp": 5}, {}, "padded vocabulary, 151936"),
        ({"tp": 5}, {"serve": SGLANG}, None),
        ({"tp": 6}, FEW_KV | {"serve": SGLANG}, "intermediate size"),
        ({"pp": 13}, {}, "12 layers"),
        ({"tp": 2, "pp": 3}, {"nodes": 2}, None),
        ({"tp": 2, "pp": 3}, {"nodes": 2, "serve": SGLANG}, "PP 3 over 2 nodes"),
        ({"pp": 3}, {"nodes": 2}, "equal parts"),
        ({"tp": 2, "cp": 2}, {}, "at least the 20 KV heads"),
        ({"tp": 2, "cp": 2}, FEW_KV, None),
        ({"tp": 2, "cp": 4}, FEW_KV, "TP × CP, 8"),
        ({"cp": 2}, {"serve": SGLANG}, None),
        ({"cp": 2}, {"serve": SGLANG, "gpu": "mi300x"}, "AMD"),
        ({}, {"serve": {"precision": "fp8"}, "gpu": "a100-80gb"}, None),
        ({}, {"serve": TRTLLM | {"precision": "fp8"}, "gpu": "a100-80gb"}, "no fp8 kernels"),
        ({}, {"serve": SGLANG | {"kv_precision": "int8"}}, "no int8 cache"),
        ({"tp": 7, "cp": 3, "pp": 99}, {"model": {"parameters": 7e9}}, None),
    ],
)
def test_start_rules(layout, case, words):
    found = faults(layout, **case)
    assert [words in each for each in found] == [True] if words else found == []


@pytest.mark.parametrize("size", ["block_size", "group_size"])
def test_weights_that_share_a_scale_stay_on_one_rank(size):
    cluster = {"nodes": 1, "gpus_per_node": 8, "gpu": "h100-sxm"}
    serve = {"input_tokens": 64, "output_tokens": 64, "precision": "fp8"}
    job = read_job({"model": MODEL | {"ffn_size": 3328}, "cluster": cluster, "serve": serve})
    stored = Quantization(precision="fp8", method="fp8", **{size: 128})
    model = replace(job.model, quantization=stored)
    two, four = (Layout(tp=tp, cp=1, pp=1, dp=1) for tp in (2, 4))
    assert start_faults(model, job.workload, two, 1) == []
    assert "intermediate size, 832" in start_faults(model, job.workload, four, 1)[0]
    assert start_faults(job.model, job.workload, four, 1) == []
