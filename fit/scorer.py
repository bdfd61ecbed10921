"""The scorer that comes with the measurements. It reads their rows, and makes a job of each."""

import importlib.util


def load_scorer(shared):
    spec = importlib.util.spec_from_file_location("score", shared / "tools/score.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
