"""DeepSeek-V3's plan beside a dense one on the same 2,048 GPUs: python benchmarks/experts.py"""

import tempfile
from pathlib import Path

from timing import RANKPLAN, best_s, running

JOB = Path(__file__).resolve().parents[1] / "examples/deepseek-v3.yaml"
CLUSTERS = {
    "256 nodes of H800": "{nodes: 256, gpus_per_node: 8, gpu: h800}",
    "32 racks of GB200 NVL72": "32x gb200-nvl72",
}

if __name__ == "__main__":
    print("| cluster | DeepSeek-V3, s | Llama 3.1 405B, s | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.yaml")
        for name, cluster in CLUSTERS.items():
            job.write_text(JOB.read_text().replace(CLUSTERS["256 nodes of H800"], cluster))
            plan = (*RANKPLAN, "plan", job, "--out", Path(scratch, "plan"))
            experts_s, dense_s = best_s(running(*plan), running(*plan, "--model", "llama-3.1-405b"))
            print(f"| {name} | {experts_s:.2f} | {dense_s:.2f} | {experts_s / dense_s:.1f} |")
