"""The parts of a launch section that no launcher could pass on."""

import re

from rankplan.errors import InputError
from rankplan.spec.job import Launch

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLACEMENT_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "SLURM_HOSTFILE",
)


def check_user_input(launch: Launch) -> None:
    texts = [("launch.command", word) for word in launch.command]
    texts.append(("launch.model_path", launch.model_path or ""))
    for name, value in launch.env:
        _check_variable_name(name)
        texts.append((f"launch.env.{name}", value))
    for place, text in texts:
        if re.search("[\0\ud800-\udfff]", text):
            raise InputError(
                "a program cannot be given a NUL or a broken Unicode character",
                place=place,
                remedy="Remove it.",
            )
    if (launch.model_path or "").startswith("-"):
        raise InputError(
            "a path that starts with a hyphen would be read as a flag",
            place="launch.model_path",
            remedy="Put ./ before it.",
        )


def _check_variable_name(name: str) -> None:
    if not _VARIABLE_NAME.fullmatch(name):
        raise InputError(
            f"{name!r} is not the name of an environment variable",
            place="launch.env",
            remedy="Use letters, digits and underscores, with no digit first.",
        )
    if name in _PLACEMENT_VARIABLES:
        raise InputError(
            "this variable would move ranks from their planned places",
            place=f"launch.env.{name}",
            remedy="Remove it: the launch script sets it.",
        )
