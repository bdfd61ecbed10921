"""A kube-apiserver and its etcd, on the loopback of one network namespace."""

import contextlib
import json
import secrets
import subprocess
from dataclasses import dataclass

from real.rigs.network import LOGIN, Network, network, require, wait_until

_ETCD = "http://127.0.0.1:2379"


@dataclass
class Kubernetes:
    net: Network

    def kubectl(self, *arguments, **options):
        folder = self.net.folder
        own = ["--kubeconfig", folder / "kubeconfig", "--cache-dir", folder / "cache"]
        return self.net.run(LOGIN, "kubectl", *own, *arguments, **options)

    def dry_run(self, text):
        check = ["create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-"]
        return self.kubectl(*check, input=text)


@contextlib.contextmanager
def kubernetes(crds):
    require("kube-apiserver", "kubectl", "etcd", "openssl")
    with network() as net:
        folder, token = net.folder, secrets.token_hex(16)
        subprocess.run(
            ["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True
        )
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        (folder / "kubeconfig").write_text(_kubeconfig(folder, token))
        urls = [f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"]
        net.start(
            LOGIN, "etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", *urls, log="etcd"
        )
        net.start(LOGIN, "kube-apiserver", *_server_flags(folder), log="apiserver")
        rig = Kubernetes(net)
        wait_until((folder / "certs" / "apiserver.crt").exists, net.logs, 60)
        wait_until(lambda: rig.kubectl("get", "--raw", "/readyz").returncode == 0, net.logs, 90)
        rig.kubectl("apply", "--server-side", *(f"--filename={each}" for each in crds), check=True)
        # kubectl's own wait fails on a definition that has no status yet.
        established = ("wait", "--for=condition=Established", "crd", "--all")
        wait_until(lambda: rig.kubectl(*established).returncode == 0, net.logs, 90)
        yield rig


def _server_flags(folder):
    return [
        f"--etcd-servers={_ETCD}",
        "--bind-address=127.0.0.1",
        "--advertise-address=10.77.0.1",
        f"--cert-dir={folder}/certs",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
        "--service-account-issuer=rig",
        "--service-cluster-ip-range=10.78.0.0/24",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    ]


def _kubeconfig(folder, token):
    authority = f"{folder}/certs/apiserver.crt"
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": authority}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "rig", "cluster": server}],
        "users": [{"name": "rig", "user": {"token": token}}],
        "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
        "current-context": "rig",
    }
    return json.dumps(config)
