"""An sshd on every node, with keys made for the occasion."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass

from real.rigs.network import LOGIN, NODES, Network, network, require, wait_until

_SERVER = """\
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PasswordAuthentication no
StrictModes no
PidFile none
SetEnv HOME={folder}
"""
_CLIENT = """\
IdentityFile {folder}/key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
"""
# sshd needs this folder, and the real /run is not ours to change.
_START = 'mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec "$@"'


@dataclass
class Ssh:
    net: Network
    env: dict  # in which plain `ssh NODE` works from the login host


@contextlib.contextmanager
def ssh():
    require("ssh", "sshd", "ssh-keygen")
    with network() as net:
        folder = net.folder
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"]
        subprocess.run(keygen, check=True)
        (folder / "known_hosts").write_text("* " + (folder / "key.pub").read_text())
        (folder / "sshd_config").write_text(_SERVER.format(folder=folder))
        (folder / "ssh_config").write_text(_CLIENT.format(folder=folder))
        client = folder / "bin" / "ssh"
        client.parent.mkdir()
        client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        client.chmod(0o755)
        server = [shutil.which("sshd"), "-D", "-e", "-f", folder / "sshd_config"]
        for node in NODES:
            net.start(node, "sh", "-c", _START, "sh", *server, log=f"sshd-{node}")
        wait_until(lambda: net.logs().count("listening on 0.0.0.0") == len(NODES), net.logs)
        env = {"PATH": f"{client.parent}:{os.environ['PATH']}"}
        reached = net.run(LOGIN, "ssh", NODES[0], "hostname", env=env)
        assert reached.stdout.strip() == NODES[0], reached.stderr + net.logs()
        yield Ssh(net, env)
