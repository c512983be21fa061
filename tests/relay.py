#!/usr/bin/env python3
"""A TCP relay that cuts a session's connections at seeded random points. It needs only Python's standard library.

    tests/relay.py --server ADDRESS --every-bytes 5000000 -- outboard run -- python train.py

runs the command with OUTBOARD_SERVER aimed through the relay, and ends with its status and a count of the cuts. With
no command it prints the relayed address, and works until it is interrupted.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter

# See docs/link.md. Control connections last a moment and do not resume, so the relay leaves them alone.
PREAMBLE_BYTES = 32
PURPOSE_AT, CALLS = 10, 2
# A cut counts as inside a transfer if this much went one way just before it, and little the other.
BULK_BYTES = 32 << 10


class Relay:
    """Listens on loopback while its `with` block lasts. Gaps between cuts are uniform, with the given means."""

    def __init__(
        self, address: str, seed: int, every_bytes: int = 0, every_s: float = 0, most_cuts: int = sys.maxsize
    ) -> None:
        if not (parts := re.fullmatch(r"(outboard://[^@]+@)\[?(.+?)\]?:(\d+)(/\w+)", address.strip())):
            raise ValueError("the server's address must look like outboard://TOKEN@HOST:PORT/FINGERPRINT")
        self._server = (parts[2], int(parts[3]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"{parts[1]}127.0.0.1:{self._listener.getsockname()[1]}{parts[4]}"
        self.counts: Counter[str] = Counter()
        self._random, self._every_bytes, self._every_s = random.Random(seed), every_bytes, every_s
        self._most_cuts = most_cuts
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._live: set[socket.socket] = set()
        self._recent = {"up": 0, "down": 0}
        self._bytes_left = self._next_gap()

    def __enter__(self) -> "Relay":
        threading.Thread(target=self._accept, daemon=True).start()
        if self._every_s:
            threading.Thread(target=self._cut_by_time, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def report(self) -> str:
        counts = self.counts
        return (
            f"{counts['cuts']} cuts ({counts['inside up']} inside uploads, {counts['inside down']} inside downloads); "
            f"{counts['up']} bytes up, {counts['down']} down"
        )

    def _next_gap(self) -> int:
        cutting = self._every_bytes and self.counts["cuts"] < self._most_cuts
        return self._random.randint(1, 2 * self._every_bytes) if cutting else sys.maxsize

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(self._server) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            preamble = client.recv(PREAMBLE_BYTES, socket.MSG_WAITALL)
            server.sendall(preamble)
            if calls := preamble[PURPOSE_AT : PURPOSE_AT + 1] == bytes([CALLS]):
                with self._lock:
                    self._live |= {client, server}
            back = threading.Thread(target=self._carry, args=[server, client, "down", calls], daemon=True)
            back.start()
            self._carry(client, server, "up", calls)
            back.join()
            with self._lock:
                self._live -= {client, server}

    def _carry(self, source: socket.socket, sink: socket.socket, way: str, calls: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(64 << 10):
                allowed, last = self._admit(source, way, len(data)) if calls else (len(data), False)
                try:
                    sink.sendall(data[:allowed])
                finally:
                    if last:
                        self._cut()
                if allowed < len(data):
                    break
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _admit(self, source: socket.socket, way: str, size: int) -> tuple[int, bool]:
        """How many of `size` bytes may pass, and whether a cut follows them."""
        with self._lock:
            if source not in self._live:
                return 0, False
            allowed = min(size, self._bytes_left)
            self._bytes_left -= allowed
            self.counts[way] += allowed
            self._recent[way] += allowed
            other = "down" if way == "up" else "up"
            self._recent[other] = max(0, min(self._recent[other], 2 * BULK_BYTES) - allowed)
            if last := self._bytes_left == 0:
                self._bytes_left = sys.maxsize
            return allowed, last

    def _cut_by_time(self) -> None:
        while not self._ended.wait(self._random.uniform(0, 2 * self._every_s)):
            self._cut()

    def _cut(self) -> None:
        """Ends every call connection, some with a reset. Whatever the relay has not passed on is lost."""
        with self._lock:
            if self._live and self.counts["cuts"] < self._most_cuts:
                reset = self._random.random() < 0.5
                for end in self._live:
                    with contextlib.suppress(OSError):
                        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
                        end.shutdown(socket.SHUT_RDWR)
                self._live.clear()
                self.counts["cuts"] += 1
                way = max(self._recent, key=self._recent.__getitem__)
                self.counts[f"inside {way}"] += self._recent[way] >= BULK_BYTES
                self._recent = {"up": 0, "down": 0}
            self._bytes_left = self._next_gap()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default=os.environ.get("OUTBOARD_SERVER", ""), help="default: OUTBOARD_SERVER")
    parser.add_argument("--every-bytes", type=int, default=0, metavar="N", help="the mean of bytes between cuts")
    parser.add_argument("--every-seconds", type=float, default=0, metavar="S", help="the mean of seconds between cuts")
    parser.add_argument("--cuts", type=int, default=sys.maxsize, metavar="N", help="stop cutting after so many")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("command", nargs="*")
    arguments = parser.parse_args()
    if min(arguments.every_bytes, arguments.every_seconds) < 0:
        parser.error("--every-bytes and --every-seconds cannot be negative")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        relay = Relay(arguments.server, arguments.seed, arguments.every_bytes, arguments.every_seconds, arguments.cuts)
    except ValueError as error:
        parser.error(str(error))
    with relay:
        try:
            if arguments.command:
                status = subprocess.call(arguments.command, env=os.environ | {"OUTBOARD_SERVER": relay.address})
                return status if status >= 0 else 128 - status
            print(relay.address, flush=True)
            threading.Event().wait()
        except KeyboardInterrupt:
            return 130 if arguments.command else 0
        except OSError as error:
            parser.error(f"cannot run {arguments.command[0]}: {error.strerror}")
        finally:
            print(f"relay: {relay.report()}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
