"""Where the plan's flags meet the user's own."""

from collections.abc import Iterable, Mapping

from rankplan.errors import InputError
from rankplan.launch.program import Flag, InFolder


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


def refuse_layout_flags(command: Iterable[str], pins: Mapping[str, str | None]) -> None:
    """`pins` gives, for each flag that would undo the plan, the layout key that does its work."""
    for name in map(flag_name, command):
        if name in pins:
            pin = f", and pin layout.{pins[name]} to choose it yourself" if pins[name] else ""
            raise InputError(
                f"{name} would change the layout that is planned",
                place="launch.command",
                remedy=f"Remove it{pin}.",
            )
