"""EP and expert TP as each program works them out. The pins come with the other degrees set."""

from msgspec.structs import replace

from rankplan.spec.layout import Pins
from rankplan.verify.layouts.settings import EXPERT_DEGREES, EXPERT_SWITCHES, Stated


def in_training(stated: Stated, pins: Pins) -> Pins:
    """A plain layout file leaves the experts open, as does a command with unread flags."""
    ep, expert_tp = stated.count("ep"), stated.count("expert_tp")
    nemo = any("model_parallel" in each.name for each in stated.settings.values())
    if (stated.program or nemo) and not stated.hidden:
        usual = pins.tp if stated.program == "megatron" or nemo else 1
        ep, expert_tp = ep or 1, expert_tp or usual
    return replace(pins, ep=ep, expert_tp=expert_tp)


def attention_dp_inside_tp(stated: Stated) -> int:
    """SGLang and TensorRT-LLM count their attention-DP ranks in the TP size."""
    if stated.switch("dp_attention"):
        return stated.count("tp" if stated.program == "trtllm" else "dp") or 1
    return stated.count("attention_dp") or 1


def servers(stated: Stated) -> int | None:
    """The DP that is given beside any attention DP inside TP."""
    taken = stated.switch("dp_attention") and stated.program != "trtllm"
    return None if taken else stated.count("dp")


def in_serving(stated: Stated, pins: Pins) -> tuple[Pins, str | None]:
    """With why the engine refuses the settings, if it does."""
    ep, expert_tp = stated.count("ep"), stated.count("expert_tp")
    ranks = (pins.tp or 1) * (pins.cp or 1)
    shown = (*EXPERT_DEGREES, *EXPERT_SWITCHES, "attention_dp")
    if stated.hidden and stated.settings.keys().isdisjoint(shown):
        return pins, None
    if stated.program == "vllm":
        # All of a server's DP ranks share the experts, so it is one replica whatever its DP.
        ranks *= pins.dp or 1
        ep = ranks if stated.switch("ep_over_all") else 1
        return replace(pins, dp=None, ep=ep, expert_tp=ranks // ep), None
    joined = attention_dp_inside_tp(stated)
    if stated.program is None and joined == 1:
        return replace(pins, ep=ep, expert_tp=expert_tp), None
    if (pins.tp or 1) % joined:
        return pins, f"Attention DP {joined} does not divide the TP size of {pins.tp}."
    if stated.switch("ep_over_all") or stated.switch("all_to_all_backend"):
        ep = ranks
    ep = ep or (max(ranks // expert_tp, 1) if expert_tp else 1)
    if ep * (expert_tp or ranks // ep) != ranks:
        given = (
            f"EP {ep} × expert TP {expert_tp} is not" if expert_tp else f"EP {ep} does not divide"
        )
        return pins, f"{given} the TP size of {ranks}."
    tp, dp = (pins.tp or 1) // joined, pins.dp and pins.dp * joined
    return replace(pins, tp=tp, dp=dp, ep=ep, expert_tp=ranks // ep), None
