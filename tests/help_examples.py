"""The examples that `--help` shows."""

import re

from stored_plans import run

from rankplan.cli.main import main

COMMANDS = ["", *main.commands]  # the first is rankplan itself


def help_of(command):
    return run(*command.split(), "--help").stdout


def examples_of(command):
    block = re.search(r"(?m)^  Examples?:\n((?:    .+\n)+)", help_of(command))[1]
    return [line.strip() for line in block.replace("\\\n", "").splitlines()]
