"""Moves and parks the sessions of running cases, and restarts their servers, at moments that a seed chooses."""

import json
import os
import random
import re
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .targets import Server

DISTURBANCES = ("move", "park", "restart")
SEED = 1
# A program runs for at most this long between two disturbances.
LONGEST_RUN_S = 0.004
# How many disturbances a session meets in a row.
BURST = 4
# A program that is stopped is let go after this long, since its session may be waiting for it.
LONGEST_STOP_S = 1.0
COMMAND_TIMEOUT_S = 120


class Disturber:
    """A thread that disturbs one session after another. The first server has the tenant `tests`."""

    def __init__(self, servers: list[Server], disturbances: Sequence[str]) -> None:
        self.servers = servers
        self.disturbances = disturbances
        self.addresses = [server.create_token("disturber", "--operator") for server in servers]
        for server in servers[1:]:
            server.create_token("tests")
        self.random = random.Random(SEED)
        self.outcomes: Counter[str] = Counter()
        self.is_over = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)

    def __enter__(self) -> "Disturber":
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over.set()
        self.thread.join()

    def finish(self) -> bool:
        """Prints what was done and what was refused, and says whether each kind of disturbance has succeeded."""
        self.__exit__()
        for outcome, count in sorted(self.outcomes.items()):
            print(f"{count:6} {outcome}")
        return all(self.outcomes[disturbance] for disturbance in self.disturbances)

    def outboard(self, *arguments: str, servers: list[str] | None = None) -> "subprocess.CompletedProcess[str]":
        command = [str(self.servers[0].outboard), *arguments, "--server", ",".join(servers or self.addresses)]
        return subprocess.run(
            command, env=self.servers[0].env, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S, check=False
        )

    def run(self) -> None:
        while not self.is_over.is_set():
            listed = json.loads(self.outboard("ps", "--json").stdout)["sessions"]
            if sessions := [session for session in listed if session["state"] not in ("starting", "ending")]:
                session = self.random.choice(sessions)
                for _ in range(BURST):
                    if not self.disturb(session, self.random.choice(self.disturbances)):
                        break
                    self.is_over.wait(self.random.uniform(0, LONGEST_RUN_S))

    def disturb(self, session: dict[str, Any], disturbance: str) -> bool:
        """Says whether the disturbance has succeeded."""

        def send(number: int) -> None:
            pid = session["process"]["pid"]
            with suppress(ProcessLookupError, FileNotFoundError):
                # Any signal stops a traced process until its tracer acts, and a case's tracer does not expect one.
                if "TracerPid:\t0\n" in Path(f"/proc/{pid}/status").read_text():
                    os.kill(pid, number)

        # Most cases are shorter than a move. One that is stopped meanwhile meets many.
        resume = threading.Timer(LONGEST_STOP_S, send, [signal.SIGCONT])
        if self.random.random() < 0.75:
            send(signal.SIGSTOP)
        resume.start()
        if disturbance == "restart":
            ended = self.outboard("restart", servers=[self.random.choice(self.addresses)])
        else:
            ended = self.outboard(disturbance, session["id"])
        resume.cancel()
        send(signal.SIGCONT)
        if ended.returncode == 0:
            self.outcomes[disturbance] += 1
        else:
            cause = re.sub(r"outboard://\S+|\b[0-9a-f]{8}\b", "*", ended.stderr.strip().rpartition("\n")[2])
            self.outcomes[f"{disturbance} refused: {cause}"] += 1
        return ended.returncode == 0
