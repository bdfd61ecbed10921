"""What frameworks hand to launchers. Nothing here is quoted or knows how it will be started."""

from rankplan.spec.plan import Outcome
from rankplan.spec.value import Value

Environment = tuple[tuple[str, str], ...]


class Variable(Value, frozen=True):
    """A word that the plan cannot know, which the script demands from its environment."""

    name: str
    meaning: str


class InFolder(Value, frozen=True):
    """A word that is the path of a file in the launch folder. Scripts spell it with $folder."""

    name: str


Word = str | Variable | InFolder

SHIM = InFolder("shim.py")
TABLE = InFolder("ranks.tbl")


def shim_words(*, any_host: bool = False) -> tuple[str | InFolder, ...]:
    """What stands between a Python interpreter and one rank's command."""
    return (SHIM, *(["--any-host"] if any_host else []), TABLE, "--")


class Flag(Value, frozen=True):
    name: str
    values: tuple[str | InFolder, ...] = ()
    rivals: tuple[str, ...] = ()  # flags that cannot stand beside it, so that it yields to them


class Program(Value, frozen=True, kw_only=True):
    """A command line: `words`, then `flags`, then the script's own arguments."""

    checked_against: str  # the release whose source the flags were read from
    words: tuple[Word, ...]
    flags: tuple[Flag, ...]
    layout_flags: tuple[str, ...]  # would undo the plan, so the script's arguments may not set them
    numa_flags: tuple[Flag, ...] = ()  # work only where numactl is installed
    env: Environment = ()
    unset: tuple[str, ...] = ()  # must not be inherited from the user's shell

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(word for word in self.words if isinstance(word, Variable))


class Host(Value, frozen=True):
    """One node's share of a training job or of a replica."""

    name: str
    gpus: tuple[int, ...]  # ascending; local rank i runs on the i-th
    env: Environment  # the same for every rank on it


class TrainingRun(Value, frozen=True, kw_only=True):
    """One program, started once for each GPU."""

    layout: str  # for people
    program: Program
    hosts: tuple[Host, ...]  # in rank order
    outcome: Outcome
    files: tuple[tuple[str, str], ...] = ()  # the framework's own, by name and text


class Server(Value, frozen=True):
    """One process, which starts its own worker for each GPU."""

    host: Host
    program: Program


LEADER = Variable("RANKPLAN_LEADER", "the address of the replica's first node")
RENDEZVOUS = Variable("RANKPLAN_RENDEZVOUS", "that address, a colon and the rendezvous port")
NODE_RANK = Variable("RANKPLAN_NODE_RANK", "this node's place in its replica, from 0")


class Replica(Value, frozen=True, kw_only=True):
    """`servers` run on the planned hosts. `head` and `follower` run wherever a scheduler puts them.

    Those two name no host, GPU, NIC or NUMA node: the launcher makes the GPUs visible. Where there
    is a follower, the launcher also sets LEADER, RENDEZVOUS and NODE_RANK on every node. Replicas
    that share a planned host have distinct ports.
    """

    index: int
    layout: str
    port: int  # on its first server's host
    rendezvous_port: int  # there too
    servers: tuple[Server, ...]
    head: Program  # for node rank 0
    follower: Program | None  # for every other node; None where a replica has one node
    outcome: Outcome
