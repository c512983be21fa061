"""A real one-node Kubernetes cluster, with no Docker and no image downloads.

It lives in namespaces of its own, whose first process is the test program: nothing outside can be reached from it, and
every daemon and pod ends when that program does. It needs root, Debian 12, micromamba and cgroup v1.
"""

import contextlib
import hashlib
import io
import json
import os
import platform
import re
import secrets
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import RigError
from .toolkits import cached, conda_forge, private_apt, run_tool

KUBERNETES = "1.34.3"
DEBIAN_PACKAGES = ["etcd-server", "runc", "containernetworking-plugins", "busybox-static"]
# Where pods reach what listens on the node.
NODE_ADDRESS = "192.0.2.1"
# The address of the `kubernetes` Service, at which the API server itself listens, as no proxy runs.
API_ADDRESS = "10.96.0.1"
BASE_IMAGE = "localhost/busybox:test"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# Private to the cluster, and gone with it.
SCRATCH = Path("/var/lib/cluster")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
CGROUPS = Path("/sys/fs/cgroup")


def obstacle() -> str | None:
    """Why this machine cannot hold the cluster, if there is a reason."""
    if not (shutil.which("apt-get") and shutil.which("micromamba")):
        return "it needs apt-get and micromamba to fetch its programs"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "--cgroup", "true"]).returncode != 0:
        return "it needs root, with the right to make namespaces"
    return None if (CGROUPS / "memory").is_dir() else "it needs cgroup v1"


def fetch() -> tuple[Path, Path, Path]:
    """The folders of Kubernetes, of containerd and of the other unpacked Debian packages. No service is installed."""
    packages = [f"kubernetes-{part}={KUBERNETES}" for part in ("server", "node", "client")]
    # Debian 12's containerd ignores CDI devices, which claims need. Debian 13's runs on Debian 12.
    containerd = unpacked("containerd-1.7", ["containerd"], URIs="http://deb.debian.org/debian", Suites="trixie")
    return conda_forge(f"kubernetes-{KUBERNETES}", packages), containerd, unpacked("kubernetes-node", DEBIAN_PACKAGES)


def unpacked(name: str, packages: list[str], **sources: str) -> Path:
    """The folder `name` of the cache, with the files of Debian's `packages`, and not those that they depend on."""

    def install(folder: Path) -> None:
        with private_apt(folder, **sources) as apt_get:
            for package in apt_get("download", *packages).glob("*.deb"):
                run_tool(["dpkg-deb", "--extract", package, folder])

    return cached(name, install)


def run_in_namespaces(arguments: list[str]) -> int:
    """Runs Python with `arguments` as the first process of new namespaces, and removes the cgroups that it leaves."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = [(CGROUPS / (name.removeprefix("name=") or "unified"), path[1:]) for _, name, path in lines]
    # A container's mounts may show its own cgroup as the root.
    places = [(mount / path if (mount / path).is_dir() else mount) / "k8s.io" for mount, path in own]
    before = {folder for place in places for folder, _, _ in os.walk(place)}
    flags = "--net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc --propagation private"
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", *flags.split(), sys.executable, *arguments]
    try:
        return subprocess.run(command).returncode
    finally:
        for _ in range(50):
            made = [folder for place in places for folder, _, _ in os.walk(place, False) if folder not in before]
            if not made:
                break
            time.sleep(0.1)
            for folder in made:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


def wait_for(what: str, condition: Callable[[], object], timeout_s: float = 180) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise RigError(f"gave up waiting until {what}")
        time.sleep(0.3)


def mount(*arguments: str | Path) -> None:
    run_tool(["mount", *arguments])


class Cluster:
    """Make one only in a program that `run_in_namespaces` started. Its `env` leads kubectl here and nowhere else."""

    def __init__(self, kubernetes: Path, containerd: Path, debian: Path) -> None:
        if os.getpid() != 1:
            raise RigError("the cluster must be started by the first process of its own namespaces")
        self.debian, self.busybox = debian, debian / "bin/busybox"
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        folders = [kubernetes / "bin", containerd / "usr/bin", debian / "usr/bin", debian / "usr/sbin", SYSTEM_PATH]
        self.kubeconfig = SCRATCH / "kubeconfig"
        self.env = {"PATH": ":".join(map(str, folders)), "HOME": str(SCRATCH), "KUBECONFIG": str(self.kubeconfig)}

    def start(self) -> None:
        self._isolate()
        self._start_containerd()
        self._start_api()
        wait_for("containerd listens", lambda: os.path.exists(CONTAINERD_SOCKET))
        self.load_image(BASE_IMAGE, {})
        self.start_kubelet()
        ready = 'jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}{.items[*].spec.taints}'
        wait_for("the node is ready", lambda: self._tries("get", "nodes", "-o", ready) == "True")
        wait_for("pods can be made", lambda: self._tries("get", "serviceaccount", "default"))

    def kubectl(self, *arguments: str) -> str:
        return run_tool(["kubectl", "--request-timeout=60s", *arguments], env=self.env)

    def objects(self, kinds: str) -> list[dict[str, Any]]:
        return list(json.loads(self.kubectl("get", kinds, "-o", "json"))["items"])

    def logs(self) -> str:
        """The end of each daemon's log."""
        return "".join(f"== {name}\n{(SCRATCH / f'{name}.log').read_text()[-1500:]}" for name in self.daemons)

    def load_image(self, name: str, programs: dict[str, Path], libraries_of: Sequence[Path] = ()) -> None:
        """Makes an image of busybox and `programs`, by their paths in it, with the libraries that they need."""
        files = {"/bin/busybox": self.busybox, **programs}
        for program in [*programs.values(), *libraries_of]:
            files |= {path: Path(path) for path in re.findall(r"(/\S+) \(0x", run_tool(["ldd", program]))}
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
            for path, source in files.items():
                tar.add(source, path[1:])
            for applet in set(run_tool([self.busybox, "--list"]).split()) - {"busybox"}:
                link = tarfile.TarInfo(f"bin/{applet}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                tar.addfile(link)
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Cmd": ["/bin/sleep", "86400"], "Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getbuffer()).hexdigest()}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        parts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
        archive = SCRATCH / "image.tar"
        with tarfile.open(archive, "w") as tar:
            for path, content in {**parts, "layer.tar": layer.getvalue()}.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        self.import_image(archive)

    def import_image(self, archive: Path) -> None:
        """Gives the node the image in `archive`, and removes that."""
        run_tool(["ctr", "--address", CONTAINERD_SOCKET, "-n", "k8s.io", "images", "import", archive], env=self.env)
        archive.unlink()

    def _tries(self, *arguments: str) -> str | None:
        for name, daemon in self.daemons.items():
            if daemon.poll() is not None:
                raise RigError(f"{name} has ended with status {daemon.returncode}")
        with contextlib.suppress(RigError):
            return self.kubectl(*arguments)
        return None

    def _spawn(self, program: str, *arguments: str) -> None:
        with open(SCRATCH / f"{program}.log", "a") as log:
            self.daemons[program] = subprocess.Popen([program, *arguments], env=self.env, stdout=log, stderr=log)

    def _write(self, name: str, content: object) -> Path:
        path = SCRATCH / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _isolate(self) -> None:
        run_tool([self.busybox, "ip", "link", "set", "lo", "up"])
        for address in NODE_ADDRESS, API_ADDRESS:
            run_tool([self.busybox, "ip", "address", "add", f"{address}/32", "dev", "lo"])
        for folder in "/run", "/var/log", "/var/lib", CGROUPS:
            mount("-t", "tmpfs", "tmpfs", folder)
        SCRATCH.mkdir()
        # Mounted afresh, each hierarchy has the caller's cgroup as its root, so pods stay within the caller's limits.
        for _, name, _ in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
            folder = CGROUPS / (name.removeprefix("name=") or "unified")
            folder.mkdir()
            options = ["-t", "cgroup", "-o", f"none,{name}" if "=" in name else name] if name else ["-t", "cgroup2"]
            mount(*options, "cgroup", folder)
        # The kubelet would set these for the whole host.
        for setting, value in ("vm/overcommit_memory", "1"), ("kernel/panic", "10"), ("kernel/panic_on_oops", "1"):
            mount("--bind", self._write(setting.replace("/", "."), value), f"/proc/sys/{setting}")
        mount("--bind", "/dev/null", "/dev/kmsg")
        mount("--make-rshared", "/")

    def _start_containerd(self) -> None:
        addresses = {"type": "host-local", "subnet": "198.51.100.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"type": "ptp", "ipMasq": False, "ipam": addresses}
        self._write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [network]})
        config = f"""
            version = 2
            [plugins."io.containerd.internal.v1.opt"]
            path = "{SCRATCH}/opt"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{BASE_IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            enable_cdi = true
            [plugins."io.containerd.grpc.v1.cri".cni]
            bin_dir = "{self.debian}/usr/lib/cni"
            conf_dir = "{SCRATCH}/cni"
        """
        self._spawn("containerd", f"--config={self._write('containerd.toml', config)}")

    def _start_api(self) -> None:
        token, key, certificate = secrets.token_hex(16), SCRATCH / "accounts.key", SCRATCH / "certs/apiserver.crt"
        run_tool(["openssl", "genrsa", "-out", key, "2048"])
        cluster = {"server": f"https://{API_ADDRESS}", "certificate-authority": str(certificate)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        }
        self._write("kubeconfig", kubeconfig)
        etcd = "http://127.0.0.1:2379"
        urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        self._spawn("etcd", f"--data-dir={SCRATCH}/etcd", "--listen-peer-urls=http://127.0.0.1:2380", *urls)
        flags = f"""
            --bind-address={API_ADDRESS} --secure-port=443 --advertise-address={NODE_ADDRESS} --etcd-servers={etcd}
            --endpoint-reconciler-type=none --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24
            --allow-privileged --kubelet-preferred-address-types=Hostname --cert-dir={certificate.parent}
            --token-auth-file={self._write("tokens", f"{token},admin,1,system:masters")}
            --service-account-issuer=test --service-account-key-file={key} --service-account-signing-key-file={key}
        """
        self._spawn("kube-apiserver", *flags.split())
        wait_for("the API server is ready", lambda: self._tries("get", "--raw", "/readyz"))
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._spawn("kube-scheduler", *common)
        own = [f"--service-account-private-key-file={key}", f"--root-ca-file={certificate}"]
        self._spawn("kube-controller-manager", *common, *own, f"--flex-volume-plugin-dir={SCRATCH}/flex")

    def start_kubelet(self) -> None:
        """Starts the kubelet, after ending the one that runs."""
        if old := self.daemons.get("kubelet"):
            old.kill()
            old.wait()
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "readOnlyPort": 0,
            "nodeStatusUpdateFrequency": "1s",
            # Acceptable only because nothing outside the namespace can connect.
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "failCgroupV1": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "volumePluginDir": f"{SCRATCH}/volume-plugins",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        files = [f"--kubeconfig={self.kubeconfig}", f"--config={self._write('kubelet.json', config)}"]
        self._spawn("kubelet", *files, "--hostname-override=localhost", f"--node-ip={NODE_ADDRESS}")
