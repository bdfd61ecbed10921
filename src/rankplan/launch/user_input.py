"""The parts of a launch section that no launcher could pass on."""

from rankplan.errors import InputError
from rankplan.spec.job import Launch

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
    for name, _ in launch.env:
        if name in _PLACEMENT_VARIABLES:
            raise InputError(
                "this variable would move ranks from their planned places",
                place=f"launch.env.{name}",
                remedy="Remove it: the launch script sets it.",
            )
    if (launch.model_path or "").startswith("-"):
        raise InputError(
            "a path that starts with a hyphen would be read as a flag",
            place="launch.model_path",
            remedy="Put ./ before it.",
        )
