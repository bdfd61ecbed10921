"""Starts Megatron on a CPU as far as its process groups, once for each run on standard input.

It has a process to itself, since it needs a newer Megatron than the other tests import.
"""

import contextlib
import io
import json
import os
import sys
import typing

import torch
import torch.distributed as dist
import typing_extensions
from torch.testing._internal.distributed.fake_pg import FakeStore

HOPPER = 9


def groups(args):
    """The ranks that share out the optimizer with the last one, and its expert groups."""
    from megatron.core import parallel_state

    dist.init_process_group("fake", store=FakeStore(), rank=args.rank, world_size=args.world_size)
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        found = {
            "shards": parallel_state.get_data_parallel_group(
                with_context_parallel=True, partial_data_parallel=True
            ),
            "expert_tp": parallel_state.get_expert_tensor_parallel_group(),
            "ep": parallel_state.get_expert_model_parallel_group(),
            "expert_dp": parallel_state.get_expert_data_parallel_group(),
        }
        return {name: dist.get_process_group_ranks(group) for name, group in found.items()}
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def start(run):
    from megatron.training import argument_utils, arguments

    arguments.get_device_arch_version = lambda: HOPPER  # it would ask the GPU
    torch.cuda.get_device_capability = lambda: (HOPPER, 0)
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(run["env"], WORLD_SIZE=str(run["gpus"]), RANK=str(run["gpus"] - 1))
    sys.argv = run["words"]
    try:
        args = arguments.validate_args(arguments.parse_args())
        config = argument_utils.core_transformer_config_from_args(args)
        chunks = args.virtual_pipeline_model_parallel_size or 1
        asked = {name: getattr(config, name) for name in run.get("fields", ())}
        return {"dp": args.data_parallel_size, "chunks": chunks, "config": asked} | groups(args)
    except (AssertionError, RuntimeError, ValueError) as error:
        return {"refused": str(error)}


if __name__ == "__main__":
    typing.override = typing_extensions.override  # all that it needs of Python 3.12
    with contextlib.redirect_stdout(io.StringIO()):
        answers = [start(run) for run in json.load(sys.stdin)]
    print(json.dumps(answers))
