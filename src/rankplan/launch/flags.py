"""Where the plan's flags and variables meet the user's own."""

from collections.abc import Iterable, Mapping

from rankplan.errors import InputError
from rankplan.launch.program import Environment, Flag, InFolder
from rankplan.spec.job import Launch
from rankplan.spec.model import Model

# For each flag that would undo the plan, the layout key that does its work.
LayoutFlags = Mapping[str, str | None]


def flag(name: str, *values: object, rivals: tuple[str, ...] = ()) -> Flag:
    words = tuple(value if isinstance(value, InFolder) else str(value) for value in values)
    return Flag(name, words, rivals)


def flag_name(word: str) -> str:
    """`--max-len` for `--max_len=8`, as parsers that take either spelling read it."""
    return word.partition("=")[0].replace("_", "-")


def not_overridden(flags: Iterable[Flag], command: Iterable[str]) -> tuple[Flag, ...]:
    """The flags that the user's command neither sets nor contradicts."""
    given = {flag_name(word) for word in command}
    return tuple(each for each in flags if given.isdisjoint((each.name, *each.rivals)))


def environment(planned: Mapping[str, str], launch: Launch) -> Environment:
    """`launch.env` wins."""
    return tuple({**planned, **dict(launch.env)}.items())


def layout_flags(model: Model, always: LayoutFlags, with_experts: LayoutFlags) -> LayoutFlags:
    return {**always, **with_experts} if model.shape and model.shape.experts else always


def refuse_layout_flags(command: Iterable[str], pins: LayoutFlags) -> None:
    for name in map(flag_name, command):
        if name in pins:
            pin = f", and pin layout.{pins[name]} to choose it yourself" if pins[name] else ""
            raise InputError(
                f"{name} would change the layout that is planned",
                place="launch.command",
                remedy=f"Remove it{pin}.",
            )
