"""Each way of installing, in a container with no network: using it, upgrading it, removing it, and its refusals."""

import os
import tempfile
from collections.abc import Callable
from functools import partial

from . import TESTS_DIR, containers
from .cases import Case, Failed
from .containers import Container, container
from .targets import Target
from .toolkits import run_tool

ALLOCATORS = "/programs/allocators allocators"
SERVE = "outboard serve --simulate 1 --listen 127.0.0.1:7462 --detach"
STATE = "--state-dir /var/lib/outboard"
# systemd gets a tree of cgroups that starts at the container's own.
SYSTEMD_FLAGS = ["--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined", "--cgroupns=private", "--tmpfs=/run"]
SYSTEMD = "mount -t cgroup2 none /sys/fs/cgroup; export container=docker; exec /lib/systemd/systemd --unit=basic.target"


def computes(box: Container, state: str = "") -> None:
    """With the running server: over its socket, and then with a new token, which is saved."""
    box.ok(f"outboard run {state} -- {ALLOCATORS}")
    box.ok(f"outboard join $(outboard token create ada {state}); outboard run -- {ALLOCATORS}")


def start_lasting(box: Container) -> None:
    box.ok("cd /tmp; (outboard run -- /programs/lasting memory_lasts && echo passed || echo failed) >lasting 2>&1 &")
    box.wait_until("grep -E 'waiting|failed' /tmp/lasting")


def finish_lasting(box: Container) -> None:
    box.ok("touch /tmp/go-on")
    box.wait_until("grep -E 'passed|failed' /tmp/lasting")
    box.ok("cat /tmp/lasting", "waiting\npassed\n")


def upgrades(box: Container, upgrade: str) -> None:
    """The file is replaced, and the old server still starts workers."""
    box.ok(upgrade)
    box.ok("ls -l /proc/[0-9]*/exe || true", "outboard (deleted)")
    for _ in "the spare worker", "a new one":
        box.ok(f"outboard run -- {ALLOCATORS}")


def lives_through(box: Container, install: str, upgrade: str, remove: str) -> None:
    box.ok(f"{install}; {SERVE}")
    computes(box)
    start_lasting(box)
    upgrades(box, upgrade)
    box.ok(f"{remove}; ! command -v outboard")
    finish_lasting(box)
    # A new server honours the saved address.
    box.ok(f"{install}; outboard stop; {SERVE}; outboard run -- {ALLOCATORS}")
    box.ok("outboard usage", "ada")


def has_help_and_licences(box: Container, prefix: str, notices: str) -> None:
    box.ok(f"zcat {prefix}/share/man/man1/outboard.1.gz", ".TH", "serve")
    box.ok(f"bash -c '. {prefix}/share/bash-completion/completions/outboard; complete -p outboard'", "outboard")
    box.ok(f"cat {notices}", "The Outboard project", "Apache License", "aws-lc-sys v", "subtle v")


def tarball(mounts: list[str]) -> None:
    flags = ["--user=1000", "--env=HOME=/tmp/home", "--env=PATH=/tmp/home/.local/bin:/usr/bin"]
    with container(containers.newest_image(), mounts + flags) as box:
        box.ok("cd /dist; sha256sum --check --strict SHA256SUMS; test $(ls | wc -l) = $(($(wc -l <SHA256SUMS) + 1))")
        lives_through(box, "sh /dist/install.sh", "sh /dist/install.sh", "rm ~/.local/bin/outboard")
        has_help_and_licences(box, "~/.local", "~/.local/share/doc/outboard/*")


def download(mounts: list[str]) -> None:
    with container(containers.glibc_image("2.17"), mounts) as box:
        box.ok("cp -r /dist /tmp/site; httpd -p 127.0.0.1:80 -h /tmp/site")
        install = "sed 's|^url=.*|url=http://127.0.0.1|' /dist/install.sh | sh"
        box.ok(f"{install}; outboard run --simulate 1 -- {ALLOCATORS}", "Installed outboard")
        box.refuses(f"for it in /tmp/site/*.tar.gz; do echo >>$it; done; {install}", "checksum", "download it again")
        box.refuses(f"rm /tmp/site/*.tar.gz; {install}", "cannot download http://127.0.0.1/outboard-")
        box.ok("outboard --version; test $(ls -A /usr/local/bin) = outboard")


def wheel(mounts: list[str]) -> None:
    with container(containers.newest_image(), [*mounts, "--env=PATH=/venv/bin:/usr/bin"]) as box:
        box.ok("python3 -m venv /venv")
        install = "pip install --no-index --find-links /dist outboard"
        lives_through(box, install, f"{install} --force-reinstall", "pip uninstall --yes outboard")
        has_help_and_licences(box, "/venv", "/venv/lib/*/site-packages/outboard-*/licenses/*")


def debian(mounts: list[str]) -> None:
    with container(containers.newest_image(), mounts + SYSTEMD_FLAGS, SYSTEMD) as box:
        install, ready = "dpkg --install /dist/*_amd64.deb", f"outboard gpus {STATE}"
        box.wait_until("systemctl is-active basic.target")
        box.ok(f"{install}; systemd-analyze verify --man=no outboard.service")
        box.refuses("systemctl is-enabled outboard || systemctl is-active outboard", "disabled\ninactive")
        has_help_and_licences(box, "/usr", "/usr/share/doc/outboard/copyright")
        box.ok("sed -i 's/--listen/--simulate 1 &/' /etc/default/outboard; systemctl enable --now outboard")
        box.wait_until(ready)
        computes(box, STATE)
        start_lasting(box)
        box.ok("grep -A9 '^Name:.outboard-worker' /proc/[0-9]*/status || true", "Uid:\t65534")
        # The lasting program goes on through an upgrade, a reload and a crash.
        box.ok(install, "Restarted")
        box.ok("ls -l /proc/$(systemctl show --value -p MainPID outboard)/exe | grep -v deleted")
        box.ok(f"systemctl reload outboard; outboard run -- {ALLOCATORS}")
        box.ok("kill -9 $(systemctl show --value -p MainPID outboard)")
        box.wait_until(f"outboard ps {STATE} | grep lasting")
        box.ok("dpkg --remove outboard; test ! -e /usr/bin/outboard", "keeps running", "systemctl stop outboard")
        finish_lasting(box)
        box.ok(f"systemctl stop outboard; {install}; systemctl enable --now outboard")
        box.wait_until(ready)
        box.ok(f"outboard run -- {ALLOCATORS}; outboard usage {STATE}", "ada")
        box.wait_until(f"! outboard ps {STATE} | grep ada")
        # Now it is idle.
        box.ok("dpkg --purge outboard; ls /var/lib/outboard", "stay in /var/lib/outboard", "key.json", "tokens.json")
        box.refuses("systemctl is-active outboard || ls /etc/systemd/system/*/outboard.service", "inactive")


def git(mounts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # As for a user, with nothing that .cargo/config.toml sets.
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_LC_")}
        source = ["--git", TESTS_DIR.parent.as_uri(), "outboard"]
        run_tool(["cargo", "install", "--locked", *source, "--root", folder], env, cwd=TESTS_DIR.parents[-1])
        symbols = run_tool(["nm", f"{folder}/bin/outboard"])
        if "jent_" in symbols or "RAND_bytes" not in symbols:
            raise Failed("the program gathers CPU jitter, which delays every connection; see crates/cli/build.rs")
        with container(containers.newest_image(), [*mounts, f"--volume={folder}/bin:/usr/local/bin:ro"]) as box:
            box.ok(SERVE)
            computes(box)


def noexec_home(mounts: list[str]) -> None:
    flags = ["--env=HOME=/home", "--tmpfs=/home:noexec", "--tmpfs=/locked:noexec"]
    with container(containers.glibc_image("2.28"), mounts + flags) as box:
        box.refuses("sh /dist/install.sh ~/.local", "/home/.local is mounted noexec", "name another folder")
        run = f"outboard run --simulate 1 -- {ALLOCATORS}"
        box.ok(f"sh /dist/install.sh; {run}")
        box.refuses(f"TMPDIR=/locked {run}", "is mounted noexec", "set OUTBOARD_CACHE_DIR")
        box.ok(f"TMPDIR=/locked OUTBOARD_CACHE_DIR=/cache {run}")
        box.ok("outboard lib ~/lib", "cannot load them from there", "noexec")


def read_only_home(mounts: list[str]) -> None:
    with container(containers.glibc_image("2.28"), [*mounts, "--env=HOME=/home", "--tmpfs=/home:ro"]) as box:
        box.refuses("sh /dist/install.sh ~/.local", "cannot write to /home/.local/bin", "name another folder")
        box.refuses(f"sh /dist/install.sh; {SERVE}", "Read-only", "--state-dir")
        address = box.ok(f"{SERVE} {STATE} >/dev/null; outboard token create ada {STATE} 2>/dev/null").strip()
        box.refuses(f"outboard join {address}", "Read-only", "OUTBOARD_CONFIG_DIR", "OUTBOARD_SERVER")
        box.ok(f"OUTBOARD_SERVER={address} outboard run -- {ALLOCATORS}")
        box.ok(f"export OUTBOARD_CONFIG_DIR=/config; outboard join {address}; outboard run -- {ALLOCATORS}")
        box.refuses(f"TMPDIR=/home outboard run {STATE} -- true", "Read-only", "set OUTBOARD_CACHE_DIR")


def musl(mounts: list[str]) -> None:
    with container(containers.musl_image(), mounts) as box:
        box.refuses("sh /dist/install.sh", "has musl", "need glibc", "Debian")
    with container(containers.glibc_image("2.28"), mounts) as box:
        box.ok("sh /dist/install.sh; mkdir -p /image/etc /image/lib; touch /image/lib/ld-musl-x86_64.so.1")
        box.refuses("outboard install --root /image", "has musl", "need glibc", "Debian")
        box.ok("test ! -e /image/opt")


def missing_driver(mounts: list[str]) -> None:
    with container(containers.glibc_image("2.28"), mounts) as box:
        remedies = ["cannot load NVIDIA's driver", "install it", "--gpus all", "--simulate 1"]
        box.refuses("sh /dist/install.sh; outboard serve", *remedies)
        box.refuses(f"outboard run -- {ALLOCATORS}", "outboard join", *remedies)


def wsl(mounts: list[str]) -> None:
    """WSL's folder, with a stand-in for its driver. No Windows takes part."""
    with container(containers.newest_image(), mounts) as box:
        box.ok("sh /dist/install.sh; mkdir -p /usr/lib/wsl/lib; touch /dev/dxg")
        box.refuses("outboard serve", "install it in Windows")
        # With another maker's GPU, a Python environment uses the pool.
        ours = "/venv/bin/python -c 'import ctypes; ctypes.CDLL(\"libcuda.so.1\").outboardClientVersion'"
        box.ok(f"python3 -m venv --without-pip /venv; outboard install --python /venv; {ours}")
        box.ok("cp /programs/no_gpu.so /usr/lib/wsl/lib/libcuda.so.1")
        box.refuses("outboard serve", "cuInit failed with CUDA_ERROR_NO_DEVICE")
        box.ok("echo /usr/lib/wsl/lib >/etc/ld.so.conf.d/ld.wsl.conf; ldconfig")
        box.refuses(ours, "/usr/lib/wsl/lib/libcuda.so.1")
        box.refuses("outboard install", "/usr/lib/wsl/lib/libcuda.so.1", "--hide-driver")
        box.ok(f"outboard run --simulate 1 -- {ALLOCATORS}")


def cases(mounts: list[str], with_git: bool) -> list[Case]:
    def run(case: Callable[[list[str]], None], _: Target) -> str:
        case(mounts)
        return ""

    ways = [tarball, download, wheel, debian, *([git] if with_git else [])]
    subjects = {"install": ways, "system": [noexec_home, read_only_home, musl, missing_driver, wsl]}
    return [Case(f"{name}.{case.__name__}", partial(run, case)) for name, group in subjects.items() for case in group]
