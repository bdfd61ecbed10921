"""The yardstick of scale.py: sort ranks by switch with NumPy and write a ranks.csv."""

import sys
from pathlib import Path

import numpy as np

ranks, tp, pp = map(int, sys.argv[2:])
node, gpu = np.divmod(np.arange(ranks), 8)
leaf = node % (ranks // 256)
order = np.lexsort((gpu, node, leaf, leaf // 16))
rank, dp = np.arange(ranks), ranks // (tp * pp)
columns = (rank, node[order], gpu[order], rank % tp, rank // (tp * dp), rank // tp % dp)
cores = [f"{g * 12}-{g * 12 + 11},{g * 12 + 96}-{g * 12 + 107}" for g in range(8)]
inside = [f'{g // 4},"{cores[g]}",mlx5_{g}' for g in range(8)]
rows = (
    f"{r},gpu{n:06},{g},{t},0,{p},{d},{inside[g]}\n"
    for r, n, g, t, p, d in zip(*(column.tolist() for column in columns), strict=True)
)
Path(sys.argv[1]).write_text("rank,node,gpu,tp,cp,pp,dp,numa,cpus,nic\n" + "".join(rows))
