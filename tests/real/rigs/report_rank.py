"""A program that saves where every rank runs, and with what, as ranks.json.

The ranks meet through torch.distributed. With REPORT_WITHOUT_TORCH set they start faster, and
meet in their shared working folder. The rank that FAIL_RANK names fails while the others wait.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path


def report(rank):
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "arguments": sys.argv[1:],
        "env": dict(os.environ),
        "cpus": sorted(os.sched_getaffinity(0)),
    }


def through_gloo():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    reports = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report(dist.get_rank()))
    if dist.get_rank() == 0:
        Path("ranks.json").write_text(json.dumps(reports))
    dist.barrier()
    dist.destroy_process_group()


def through_files():
    rank = int(os.environ["RANK"])
    files = [Path(f"rank{each}.json") for each in range(int(os.environ["WORLD_SIZE"]))]
    draft = files[rank].with_suffix(".draft")
    draft.write_text(json.dumps(report(rank)))
    draft.rename(files[rank])
    while not all(file.exists() for file in files):
        time.sleep(0.05)
    if rank == 0:
        Path("ranks.json").write_text(json.dumps([json.loads(file.read_text()) for file in files]))


if __name__ == "__main__":
    through_files() if os.environ.get("REPORT_WITHOUT_TORCH") else through_gloo()
    if "FAIL_RANK" in os.environ:
        if os.environ["FAIL_RANK"] == os.environ["RANK"]:
            sys.exit(f"rank {os.environ['RANK']} fails")
        time.sleep(300)
