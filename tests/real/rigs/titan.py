"""torchtitan on a released PyTorch, and recipes for a model that it ships none for."""

import pytest


def import_torchtitan(monkeypatch):
    from torch.distributed import pipelining

    # torchtitan wants a nightly PyTorch. Its MoE runtime, unused here, imports names ours lacks.
    def missing(name):
        if name.startswith(("analyze_", "Pipeline")):
            return object
        raise AttributeError(name)

    monkeypatch.setattr(pipelining, "__getattr__", missing, raising=False)
    pytest.importorskip("torchtitan")


def qwen3_moe(seq_len=2048):
    from torchtitan.models.qwen3 import build_model_config
    from torchtitan_recipes.models.qwen3 import qwen3_14b

    config = qwen3_14b(seq_len)
    config.parallelism.expert_parallel_degree = 2
    config.model = build_model_config("30B-A3B", seq_len=seq_len, parallelism=config.parallelism)
    return config
