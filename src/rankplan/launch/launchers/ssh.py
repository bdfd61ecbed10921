"""Scripts for single nodes, and one that runs them all over ssh."""

from rankplan.launch.launchers import torchrun
from rankplan.launch.program import SHIM, TABLE, Replica, Server, TrainingRun
from rankplan.launch.shell import render
from rankplan.spec.job import Launch


def write(replicas: tuple[Replica, ...], launch: Launch) -> dict[str, str]:
    program = replicas[0].servers[0].program
    files = {
        "serve.sh": render("serve.sh.j2", replicas=replicas, program=program, file_name=_file_name)
    }
    for replica in replicas:
        for server in replica.servers:
            files[_file_name(replica, server)] = render(
                "server.sh.j2", replica=replica, host=server.host, program=server.program
            )
    return files


def write_training(run: TrainingRun, launch: Launch) -> dict[str, str]:
    files = torchrun.write(run, launch)
    sent = [*files, SHIM.name, TABLE.name, *dict(run.files)]
    return files | {"train.sh": render("train.sh.j2", run=run, sent=sent)}


def _file_name(replica: Replica, server: Server) -> str:
    return f"replica{replica.index}-{server.host.name}.sh"
