"""Podman inside the cluster's namespaces, and the images that it builds with `deploy/images` from Debian's packages."""

import functools
import json
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import TESTS_DIR, toolkits
from .build import code_for
from .cluster import SCRATCH, Cluster, unpacked
from .toolkits import conda_forge, run_tool

ROOT = TESTS_DIR.parent
FOLDER = SCRATCH / "images"
# Debian's C library and the tests' CUDA programs, and nothing of Outboard's or NVIDIA's.
BASE = "localhost/debian:test"
SERVER, CLIENT = "localhost/outboard/server:latest", "localhost/outboard/client:latest"
# Each has `puppet`, built for its own C library.
MUSL, OLD_GLIBC = "localhost/musl:test", "localhost/old-glibc:test"
PUPPET, SHARER, PROBE = (
    ROOT / "crates/cli/tests" / name for name in ("commands/puppet.c", "commands/sharer.c", "jobs/probe.cu")
)
MACHINE = platform.machine()


def fetch() -> tuple[Path, Path, Path, Path]:
    """The folders of Podman, of the base image's packages, of musl and of glibc 2.12."""
    libraries = ["libdevmapper1.02.1", "libgpgme11", "libassuan0", "libgpg-error0", "libsubid4", "libglib2.0-0"]
    return (
        unpacked("podman", ["podman", "conmon", "golang-github-containers-common", *libraries]),
        unpacked("debian-base", ["libc6", "libc-bin", "libgcc-s1", "libstdc++6", "bash", "libtinfo6"]),
        unpacked("musl", ["musl", "musl-dev"]),
        conda_forge("glibc-2.12", ["sysroot_linux-64=2.12"]) / "x86_64-conda-linux-gnu/sysroot",
    )


@dataclass(frozen=True)
class Podman:
    cluster: Cluster
    # Leads `podman` to the cluster's own store of images.
    env: dict[str, str]

    def run(self, verb: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        # The cluster removes the cgroups that are left below this one.
        place = ["--cgroup-parent=/k8s.io/podman"] if verb == "run" else []
        command = ["podman", verb, *place, *map(str, arguments)]
        return subprocess.run(command, env=self.env, text=True, capture_output=True, input="", timeout=300)

    def ok(self, verb: str, *arguments: str | Path) -> str:
        done = self.run(verb, *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def build_outboard(self, base: str, repository: str) -> subprocess.CompletedProcess[str]:
        options = ["--engine", "podman", "--base", base, "--repository", repository, "--notices", f"{FOLDER}/notices"]
        command = [str(ROOT / "deploy/images/build"), *options, str(FOLDER / "outboard")]
        return subprocess.run(command, env=self.env, text=True, capture_output=True, timeout=600)

    def give_to_node(self, image: str) -> None:
        self.ok("save", "--output", FOLDER / "image.tar", image)
        self.cluster.import_image(FOLDER / "image.tar")

    def import_root(self, image: str, root: Path) -> None:
        """Makes `image` of the folder `root` and busybox."""
        for folder in "bin", "etc", "tmp":
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "tmp").chmod(0o1777)
        shutil.copy(self.cluster.busybox, root / "bin")
        for applet in run_tool([self.cluster.busybox, "--list"]).split():
            if not (root / "bin" / applet).exists():
                (root / "bin" / applet).symlink_to("busybox")
        run_tool(["tar", "-cf", FOLDER / "root.tar", "-C", root, "."])
        self.ok(
            "import", "--change", "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", FOLDER / "root.tar", image
        )
        shutil.rmtree(root)


def _start_podman(cluster: Cluster, programs: Path) -> Podman:
    settings = {
        "containers.conf": f"""
            [containers]
            netns = "host"
            default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
            log_driver = "k8s-file"
            seccomp_profile = "{programs}/usr/share/containers/seccomp.json"
            [network]
            network_backend = "cni"
            network_config_dir = "{FOLDER}/networks"
            cni_plugin_dirs = ["{cluster.debian}/usr/lib/cni"]
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            lock_type = "file"
            runtime = "runc"
            conmon_path = ["{programs}/usr/bin/conmon"]
            runtimes = {{ runc = ["{cluster.debian}/usr/sbin/runc"] }}
        """,
        "storage.conf": f'[storage]\ndriver = "overlay"\nrunroot = "/run/containers"\ngraphroot = "{FOLDER}/store"',
    }
    for name, text in settings.items():
        (FOLDER / name).write_text(text)
    # Podman reads its policy, and CDI files, only from /etc. From here on, changes there stay in the cluster.
    layers = [FOLDER / "etc-changes", FOLDER / "etc-work"]
    for layer in layers:
        layer.mkdir()
    run_tool(["mount", "-t", "overlay", "-o", f"lowerdir=/etc,upperdir={layers[0]},workdir={layers[1]}", "etc", "/etc"])
    Path("/etc/containers").mkdir(exist_ok=True)
    Path("/etc/containers/policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    # It starts copies of itself with no environment, so LD_LIBRARY_PATH would not do.
    folders = "".join(f"{programs}/{lib}/{MACHINE}-linux-gnu\n" for lib in ("usr/lib", "lib"))
    Path("/etc/ld.so.conf.d/zz-podman.conf").write_text(folders)
    run_tool(["mount", "-t", "tmpfs", "tmpfs", "/var/cache"])
    run_tool(["ldconfig", "-X"], env=cluster.env)
    env = {
        "PATH": f"{programs}/usr/bin:{cluster.env['PATH']}",
        "HOME": str(FOLDER),
        "TMPDIR": str(FOLDER),
        "CONTAINERS_CONF": str(FOLDER / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(FOLDER / "storage.conf"),
        # Building then makes no cgroup and no network.
        "BUILDAH_ISOLATION": "chroot",
    }
    return Podman(cluster, env)


@functools.cache
def build(cluster: Cluster, outboard: Path) -> Podman:
    """Podman, with all the images that are named above."""
    programs, debian, musl, old_glibc = fetch()
    (FOLDER / "notices").mkdir(parents=True)
    (FOLDER / "notices/NOTICE").write_text("a notice\n")
    podman, root = _start_podman(cluster, programs), FOLDER / "root"

    shutil.copytree(debian, root, symlinks=True, ignore=shutil.ignore_patterns("share", "gconv", "locale"))
    for source in PUPPET, SHARER:
        run_tool(["cc", source, "-ldl", "-o", root / "bin" / source.stem])
    toolkits.default().run([PROBE, *code_for(90), "-o", root / "bin/probe"])
    podman.import_root(BASE, root)

    libraries = musl / f"usr/lib/{MACHINE}-linux-musl"
    loader, libc = f"/lib/ld-musl-{MACHINE}.so.1", musl / f"lib/{MACHINE}-linux-musl/libc.so"
    for folder in "bin", "lib":
        (root / folder).mkdir(parents=True)
    shutil.copy(libc, f"{root}{loader}")
    flags = ["-nostdinc", "-nostdlib", f"-I{musl}/usr/include/{MACHINE}-linux-musl", f"-Wl,-dynamic-linker,{loader}"]
    run_tool(["cc", *flags, libraries / "Scrt1.o", PUPPET, f"-L{libc.parent}", "-l:libc.so", "-o", root / "bin/puppet"])
    podman.import_root(MUSL, root)

    shutil.copytree(old_glibc / "lib64", root / "lib64", symlinks=True)
    (root / "bin").mkdir()
    flags = [f"--sysroot={old_glibc}", f"-B{old_glibc}/usr/lib64", f"-L{old_glibc}/usr/lib64", "-no-pie"]
    run_tool(["cc", *flags, PUPPET, "-ldl", "-o", root / "bin/puppet"])
    podman.import_root(OLD_GLIBC, root)

    run_tool(["strip", outboard, "-o", FOLDER / "outboard"])
    built = podman.build_outboard(BASE, "localhost/outboard")
    assert built.stdout.split() == [SERVER, CLIENT], built.stdout + built.stderr
    return podman
