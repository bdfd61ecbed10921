"""How long --help takes, beside an interpreter that does nothing: python benchmarks/start.py"""

import sys

from timing import RANKPLAN, best_s, running

from rankplan.cli.main import main as commands


def main():
    lines = [["--help"], *([name, "--help"] for name in commands.commands)]
    actions = {
        "python -c pass": running(sys.executable, "-c", "pass"),
        **{" ".join(["rankplan", *words]): running(*RANKPLAN, *words) for words in lines},
    }
    times_s = best_s(*actions.values(), repeats=10)
    print("| command | ms | over a bare interpreter |\n|---|---|---|")
    for name, time_s in zip(actions, times_s, strict=True):
        print(f"| `{name}` | {time_s * 1000:.0f} | {time_s / times_s[0]:.1f} |")


if __name__ == "__main__":
    main()
