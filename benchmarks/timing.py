"""What the benchmarks share."""

import compileall
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import rankplan

RANKPLAN = [str(Path(sys.executable).with_name("rankplan"))]


def best_s(*actions, repeats=5):
    """Each action's least time. They take turns, so that a busy moment hits all alike."""
    # An installed package has its bytecode; a checkout may not.
    compileall.compile_dir(Path(rankplan.__file__).parent, quiet=1)
    least = [float("inf")] * len(actions)
    for _ in range(repeats):
        for at, action in enumerate(actions):
            start = time.perf_counter()
            action()
            least[at] = min(least[at], time.perf_counter() - start)
    return least


def _cpu_s():
    """Of this process and of the commands that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def spent_s(action):
    """By the clock, and on the CPU."""
    start, start_cpu = time.perf_counter(), _cpu_s()
    action()
    return time.perf_counter() - start, _cpu_s() - start_cpu


def compare_commands(actions, repeats, decimals, over):
    """Print a table of two named actions' least times, and number `over`'s against the other's."""
    best_s(*actions.values(), repeats=1)  # compiles the bytecode and fills the file cache
    least = np.min([[spent_s(each) for each in actions.values()] for _ in range(repeats)], axis=0)
    print("| command | s | CPU s |\n|---|---|---|")
    for name, (clock_s, cpu_s) in zip(actions, least, strict=True):
        print(f"| `{name}` | {clock_s:.{decimals}f} | {cpu_s:.{decimals}f} |")
    clock, cpu = least[over] / least[1 - over]
    print(f"| ratio | {clock:.1f} | {cpu:.1f} |")


def running(*command):
    """An action that runs a whole command."""
    return lambda: subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def tree_conf(nodes, leaf_nodes=32, spine_leaves=16):
    """A three-tier topology.conf that lists every name, dealt over the leaves."""
    leaves = nodes // leaf_nodes
    lines = [
        f"SwitchName=leaf{leaf} Nodes=" + ",".join(f"gpu{n:06}" for n in range(leaf, nodes, leaves))
        for leaf in range(leaves)
    ]
    spines = -(-leaves // spine_leaves)
    for spine in range(spines):
        last = min((spine + 1) * spine_leaves, leaves) - 1
        lines.append(f"SwitchName=spine{spine} Switches=leaf[{spine * spine_leaves}-{last}]")
    return "\n".join([*lines, f"SwitchName=core Switches=spine[0-{spines - 1}]", ""])
