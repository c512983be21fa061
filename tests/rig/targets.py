"""Where a case runs: on NVIDIA's driver, or through a server of the rig's own over one of the links."""

import os
import signal
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import RigError
from .processes import Process, eventually
from .toolkits import run_tool

WAYS = ("native", "gpu", "sim")
LINKS = ("unix", "tls")

SIMULATOR_FLAGS = ["--simulate", "2", "--gpu-memory", "4GiB"]
SERVER_START_S = 60


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def clean_environment() -> dict[str, str]:
    """This process's environment, less the settings that would aim a test at the developer's own pool."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in ("OUTBOARD_BATCHING", "OUTBOARD_LOG") or not name.startswith("OUTBOARD_")
    }


@dataclass(frozen=True)
class Server:
    outboard: Path
    state_dir: Path
    env: dict[str, str]
    process: Process

    def address(self, link: str) -> str:
        return f"unix:{self.state_dir}/outboard.sock" if link == "unix" else self.create_token("tests")

    def create_token(self, name: str, *flags: str) -> str:
        command: list[str | Path] = [self.outboard, "token", "create", name, *flags, "--state-dir", self.state_dir]
        return next(word for word in run_tool(command, self.env).split() if word.startswith("outboard://"))


@contextmanager
def serve(outboard: Path, way: str, env: dict[str, str] | None = None, flags: Sequence[str] = ()) -> Iterator[Server]:
    """A server on a Unix socket and a loopback port. It and its clients keep their files in a temporary folder."""
    if not outboard.is_file():
        raise RigError(f"{outboard} does not exist; build it with `cargo build`, or name another with --outboard")
    with tempfile.TemporaryDirectory(prefix="outboard-tests-", ignore_cleanup_errors=True) as folder:
        homes = {f"XDG_{kind.upper()}_HOME": f"{folder}/{kind}" for kind in ("cache", "config", "data", "state")}
        client_env = clean_environment() | homes
        state_dir = Path(folder, "server")
        port = free_port()
        command = [str(outboard), "serve", "--listen", f"127.0.0.1:{port}", "--state-dir", str(state_dir), *flags]
        if way == "sim":
            # A case that sizes the card itself wants its programs to meet on one.
            command += ["--simulate", "1"] if "--gpu-memory" in flags else SIMULATOR_FLAGS
        with Process(command, client_env | (env or {})) as process:

            def ready() -> bool:
                return (state_dir / "outboard.sock").exists() and accepts(port)

            eventually(lambda: process.wait(0) is not None or ready(), SERVER_START_S)
            if process.wait(0) is not None or not ready():
                raise RigError(f"the server did not start:\n{process.output()}")
            try:
                yield Server(outboard, state_dir, client_env, process)
            finally:
                process.signal(signal.SIGTERM)
                process.wait(5)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class Target:
    way: str
    timeout_s: float
    # The rest is for the ways through Outboard.
    server: Server | None = None
    link: str = ""
    address: str = ""
    prefix: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.way}-{self.link}" if self.server else self.way

    def start(self, command: list[str], flags: list[str], env: dict[str, str]) -> Process:
        """Starts `command` with `env` added to its environment. `flags` go to `outboard run`."""
        if self.server is None:
            return Process(command, clean_environment() | env)
        run = [*self.prefix, str(self.server.outboard), "run", "--server", self.address, *flags, "--"]
        return Process(run + command, self.server.env | env)
