"""Fit what experts add to serving latency, on the dense constants: python fit/serving_experts.py"""

import fitting
import numpy as np
from serving_latency import Runs

TABLE = "serving_experts"
MEASUREMENTS = "serving-moe.csv"


def runs_of(shared):
    return Runs(shared, TABLE, MEASUREMENTS)


if __name__ == "__main__":
    runs = runs_of(fitting.SHARED)
    fitting.write(TABLE, runs.fit({}, np.ones(len(runs.rows), dtype=bool)), "serving_experts.py")
