"""`rankplan completion`.

click finds the offers, but the scripts are our own: click's lose a word at = or at a space,
and cannot offer names and files together.
"""

from collections.abc import Iterator

import click
from click.shell_completion import ShellComplete, split_arg_string

from rankplan.cli import output

_CURSOR = "\0"  # no command line holds one


@click.command(short_help="Print the script that makes Tab complete in a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.option("--line", hidden=True)  # how the scripts ask: the command up to the cursor
@click.pass_context
def completion(ctx: click.Context, shell: str, line: str | None) -> None:
    """Print the script that makes Tab complete commands, flags, built-in names and files.

    Put your shell's line in ~/.bashrc, in ~/.zshrc after compinit, or in config.fish.

    \b
    Examples:
      eval "$(rankplan completion bash)"
      eval "$(rankplan completion zsh)"
      rankplan completion fish | source
    """
    if line is None:
        from importlib.resources import files

        output.show_text((files("rankplan") / f"data/completion.{shell}").read_text("utf-8"))
    else:
        output.show_text("".join(_answers(ctx.find_root().command, shell, line)))


def _answers(root: click.Command, shell: str, line: str) -> Iterator[str]:
    """Lines of `file`, of `dir`, or of `plain`, a word and its help, between tabs."""
    *words, typed = split_arg_string(line + _CURSOR)
    words, typed = words[1:], typed.removesuffix(_CURSOR)
    flag = ""
    if typed.startswith("--") and "=" in typed:
        name, _, typed = typed.partition("=")
        words, flag = [*words, name], name + "="
    for item in ShellComplete(root, {}, "rankplan", "").get_completions(words, typed):
        if item.type != "plain":
            yield f"{item.type}\n"
        elif shell == "bash":  # it has its own idea of where a word starts, so it gets the rest
            yield f"plain\t{item.value[len(typed) :]}\n"
        else:
            yield f"plain\t{flag}{item.value}\t{item.help or ''}\n"
