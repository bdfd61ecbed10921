"""A torch.distributed program whose rank 0 saves where every rank runs, and with what."""

import json
import os
import socket
import sys
from pathlib import Path

import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    report = {
        "rank": dist.get_rank(),
        "host": socket.gethostname(),
        "arguments": sys.argv[1:],
        "env": dict(os.environ),
        "cpus": sorted(os.sched_getaffinity(0)),
    }
    reports = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    if dist.get_rank() == 0:
        Path("ranks.json").write_text(json.dumps(reports))
    dist.barrier()
    dist.destroy_process_group()
