"""The Helm chart as it is installed on the cluster, and pods that use it."""

import base64
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import cluster_images as images
from .cluster import SCRATCH, Cluster, wait_for
from .toolkits import conda_forge, run_tool

FOLDER = SCRATCH / "plugin"
CHART = images.ROOT / "deploy/helm/outboard"
RESOURCE = "outboard.dev/gpu"
GPUS, GPU_MIB, SHARES = 2, 256, 3
VALUES = {
    "image": {"repository": "localhost/outboard/server", "tag": "latest", "pullPolicy": "Never"},
    "server": {"simulate": GPUS, "args": [f"--gpu-memory={GPU_MIB}M"]},
    "plugin": {"shares": SHARES, "maxWeight": 10},
}
# The chart's namespace, and that of the users' pods.
SYSTEM, TEAM = "outboard", "team"


def fetch_helm() -> Path:
    return conda_forge("helm-4.2.0", ["kubernetes-helm=4.2.0"]) / "bin/helm"


def container(name: str, script: str, gpus: int = 1, image: str = images.BASE, **fields: object) -> dict[str, Any]:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "resources": {"limits": {RESOURCE: gpus}} if gpus else {},
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        **fields,
    }


def taking_orders(name: str, program: str) -> str:
    """Makes the files through which the pod `name` takes orders and answers, and gives the script of its program."""
    (FOLDER / f"{name}.in").unlink(missing_ok=True)
    os.mkfifo(FOLDER / f"{name}.in")
    (FOLDER / f"{name}.out").write_text("")
    return f"{program} 0<>/shared/{name}.in >>/shared/{name}.out 2>>/shared/{name}.err"


@dataclass(frozen=True)
class Pod:
    site: "Site"
    name: str

    def kubectl(self, verb: str, *arguments: str) -> str:
        return self.site.cluster.kubectl(verb, f"--namespace={TEAM}", f"pod/{self.name}", *arguments)

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self.kubectl("get", "--output=json"))["status"])

    def output(self) -> str:
        """Its log, once it has ended."""
        wait_for(f"{self.name} has ended", lambda: self.status()["phase"] in ("Succeeded", "Failed"))
        return self.kubectl("logs", "--all-containers")

    def shell(self, script: str) -> str:
        return self.kubectl("exec", "--", "sh", "-c", f"exec 2>&1; {script}; true")

    def answers(self) -> list[str]:
        return (FOLDER / f"{self.name}.out").read_text().splitlines()

    def tell(self, orders: str) -> None:
        """Gives orders to a pod that `Site.start` made."""
        with open(FOLDER / f"{self.name}.in", "w") as pipe:
            pipe.write(f"{orders}\n")

    def ask(self, orders: str) -> list[str]:
        before = len(self.answers())
        self.tell(orders)
        wait_for(f"{self.name} answers", lambda: len(self.answers()) >= before + len(orders.split()))
        return self.answers()[before:]

    def crash(self) -> None:
        """Aborts the program, and waits until the kubelet has started its container again."""
        assert self.ask("unknown") == ["ok"]

    def ready(self) -> "Pod":
        wait_for(f"{self.name}'s program starts", self.answers)
        assert self.answers() == ["ok"], self.answers()
        return self


@dataclass(frozen=True)
class Site:
    cluster: Cluster
    program: Path

    def helm(self, *arguments: str) -> str:
        return run_tool([fetch_helm(), f"--namespace={SYSTEM}", *arguments], env=self.cluster.env)

    def install(self, *settings: str, shares: int = GPUS * SHARES) -> None:
        """Installs or upgrades the chart, and waits until the node offers `shares`."""
        (values := FOLDER / "values.json").write_text(json.dumps(VALUES))
        options = ["--install", "--create-namespace", f"--values={values}", *(f"--set={it}" for it in settings)]
        self.helm("upgrade", "outboard", str(CHART), *options)
        self.await_plugin(shares)

    def await_plugin(self, shares: int = GPUS * SHARES) -> None:
        self.system("rollout", "status", "daemonset/outboard-plugin", "--timeout=180s")
        wait_for("the plugin registers", lambda: "offering" in self.system("logs", "daemonset/outboard-plugin"))
        self.await_shares(shares)

    def system(self, *arguments: str) -> str:
        return self.cluster.kubectl(f"--namespace={SYSTEM}", *arguments)

    def own_pod(self, component: str) -> dict[str, Any]:
        selector = f"--selector=app.kubernetes.io/component={component}"
        (pod,) = json.loads(self.system("get", "pods", selector, "--output=json"))["items"]
        return dict(pod)

    def secret(self) -> dict[str, str]:
        data = json.loads(self.system("get", "secret/outboard-keys", "--output=json"))["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def shares(self) -> int:
        return int(self.cluster.objects("nodes")[0]["status"]["allocatable"].get(RESOURCE, 0))

    def await_shares(self, count: int) -> None:
        wait_for(f"the node offers {count} shares", lambda: self.shares() == count)

    def operator(self, *arguments: str) -> str:
        """Runs a command of Outboard in the server's pod."""
        return self.system("exec", "daemonset/outboard-server", "--", "outboard", *arguments)

    def sessions(self) -> dict[str, dict[str, Any]]:
        """By their tenants."""
        return {session["tenant"]: session for session in json.loads(self.operator("ps", "--json"))["sessions"]}

    def gpus(self) -> list[dict[str, Any]]:
        return list(json.loads(self.operator("gpus", "--json"))["gpus"])

    def pod_tokens(self) -> dict[str, dict[str, Any]]:
        tokens = json.loads(self.operator("token", "list", "--json"))["tokens"]
        return {token["name"]: token for token in tokens if token["role"] == "pod"}

    def create(
        self, name: str, *containers: dict[str, Any], terms: dict[str, str] | None = None, **spec: object
    ) -> Pod:
        metadata = {"name": name, "annotations": {f"outboard.dev/{key}": it for key, it in (terms or {}).items()}}
        volumes = [{"name": "shared", "hostPath": {"path": str(FOLDER)}}]
        usual = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "volumes": volumes}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": {**usual, **spec, "containers": containers},
        }
        self.create_object(pod)
        return Pod(self, name)

    def create_object(self, manifest: object) -> None:
        command = ["kubectl", "create", f"--namespace={TEAM}", "--filename=-"]
        done = subprocess.run(command, input=json.dumps(manifest), env=self.cluster.env, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr

    def start(self, name: str, program: str, gpus: int = 1, terms: dict[str, str] | None = None, **spec: object) -> Pod:
        """A pod whose program takes orders through files, which no restart of the kubelet closes."""
        return self.create(name, container("main", taking_orders(name, program), gpus), terms=terms, **spec)

    def clear(self) -> None:
        self.cluster.kubectl("delete", "pods,resourceclaims", "--all", f"--namespace={TEAM}")
