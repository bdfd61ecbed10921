"""Layouts that the search offers, given to Megatron's own parser, checks and process groups.

MEGATRON_0_19 names a folder that holds the megatron-core 0.19.0 and triton wheels' contents.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from launch.described import run_of, words_of
from msgspec.structs import asdict
from search.test_space import MODELS, job_of, offered

FOLDER = os.environ.get("MEGATRON_0_19")
LAUNCH = {
    "launcher": "slurm",
    # The fused kernel needs Transformer Engine, and that a GPU.
    "command": "pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer --no-rope-fusion",
}

pytestmark = pytest.mark.skipif(not FOLDER, reason="MEGATRON_0_19 is not set")


def launched(job, layout):
    settings = {"layout": asdict(layout), "launch": LAUNCH, "placement": {"policy": "fastest"}}
    program = run_of(job | settings).program
    return {"words": words_of(program), "env": dict(program.env), "gpus": layout.gpus}


def answers_to(runs):
    done = subprocess.run(
        [sys.executable, "-m", "real.rigs.megatron_validator"],
        input=json.dumps(runs),
        env=os.environ | {"PYTHONPATH": os.pathsep.join([FOLDER, str(Path(__file__).parents[1])])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def one_of_each_kind(job):
    layouts = offered(job)
    random.Random(0).shuffle(layouts)
    layers, kv_heads = job["model"]["layers"], job["model"]["kv_heads"]

    def kind(each):
        uneven = layers % (each.pp * each.virtual_stages) > 0
        sharding = each.zero, each.hybrid_sharding
        return each.tp > kv_heads, each.cp > 1, each.virtual_stages > 1, uneven, sharding

    return {kind(each): each for each in layouts}.values()


def test_megatron_starts_what_the_search_offers_and_refuses_a_wrong_batch():
    jobs = [job_of("megatron", model, 16, 48) for model in (MODELS[0], MODELS[2])]
    jobs[1]["train"] |= {"overlap": False, "precision": "fp8"}
    pairs = [(job, layout) for job in jobs for layout in one_of_each_kind(job)]
    runs = [launched(job, layout) for job, layout in pairs]
    wrong = runs[0] | {"words": [*runs[0]["words"], "--micro-batch-size", "7"]}
    *answers, refusal = answers_to([*runs, wrong])

    assert "batch" in refusal["refused"]
    for (_, layout), answer in zip(pairs, answers, strict=True):
        assert "refused" not in answer, (layout, answer)
        assert (answer["dp"], answer["chunks"]) == (layout.dp, layout.virtual_stages)
        assert len(answer["shards"]) == layout.shard_ranks(gpus_per_node=4)
        if layout.hybrid_sharding:
            assert len({rank // 4 for rank in answer["shards"]}) == 1
