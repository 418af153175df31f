"""Validates deploy/kserve on a kube-apiserver of its own, on loopback.

The argument is a folder with KServe's full CRDs, gzipped or not.
"""

import contextlib
import gzip
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.server import PROJECT, eventually, free_ports

TOOLS = ("etcd", "kube-apiserver", "kubectl", "openssl")
MANIFESTS = sorted((PROJECT / "deploy/kserve").glob("*.yaml"))


@contextlib.contextmanager
def running(folder, *command):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def cluster(folder):
    """Yields a function that runs kubectl against it."""
    client, peer, port = free_ports(3)
    store, peers = (f"http://127.0.0.1:{number}" for number in (client, peer))
    token, key, config = secrets.token_hex(), folder / "key.pem", folder / "kubeconfig"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    address = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    settings = {
        "clusters": [{"name": "own", "cluster": address}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    config.write_text(json.dumps(settings))

    def kubectl(*arguments, text=None):
        command = [
            "kubectl",
            f"--kubeconfig={config}",
            f"--cache-dir={folder}",
            *arguments,
        ]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    etcd = running(
        folder,
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
    )
    api = running(
        folder,
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={folder / 'tokens.csv'}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://127.0.0.1",
        "--disable-admission-plugins=ServiceAccount",
    )
    with etcd, api:
        eventually(lambda: kubectl("get", "namespace", "default").returncode == 0)
        yield kubectl


def require(run):
    if run.returncode:
        sys.exit(run.stderr)


def as_pod(runtime):
    spec = {key: runtime["spec"][key] for key in ("containers", "volumes")}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "pod"},
        "spec": spec,
    }


def validate(kubectl):
    def dry_run(text):
        options = ("--dry-run=server", "--validate=strict")
        return kubectl("create", *options, "--filename=-", text=text)

    runtime = (PROJECT / "deploy/kserve/runtime.yaml").read_text()
    pod = yaml.safe_dump(as_pod(yaml.safe_load(runtime)))
    cases = [(path.name, path.read_text(), None) for path in MANIFESTS]
    cases += [
        ("the runtime's pod, under Pod Security restricted", pod, None),
        ("a misspelt field", runtime.replace("autoSelect", "autoSelct"), "autoSelct"),
        (
            "a pod that may be root",
            pod.replace("Root: true", "Root: false"),
            "PodSecurity",
        ),
    ]
    passed = True
    for title, text, complaint in cases:
        run = dry_run(text)
        as_expected = complaint in run.stderr if complaint else not run.returncode
        verdict = "refused" if run.returncode else "valid"
        print(
            f"{title}: {verdict}", "" if as_expected else f"UNEXPECTEDLY {run.stderr}"
        )
        passed &= as_expected
    return passed


def main(crds):
    files = sorted(Path(crds).glob("*.y*ml*")) if crds else []
    if not files:
        sys.exit("name the folder with KServe's CRDs: make check-deploy CRDS=FOLDER")
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"{', '.join(missing)} must be on the PATH: see docs/kserve.md")
    with tempfile.TemporaryDirectory() as folder, cluster(Path(folder)) as kubectl:
        for file in files:
            data = file.read_bytes()
            text = (gzip.decompress(data) if file.suffix == ".gz" else data).decode()
            require(kubectl("apply", "--server-side", "--filename=-", text=text))
        wait = ("wait", "--for=condition=Established", "crd", "--all")
        eventually(lambda: kubectl(*wait).returncode == 0)
        label = "pod-security.kubernetes.io/enforce=restricted"
        require(kubectl("label", "namespace", "default", label))
        sys.exit(not validate(kubectl))


if __name__ == "__main__":
    main(sys.argv[1])
