#!/usr/bin/env python3
"""Measures Outboard against the local GPU, and writes every sample to a file that report.py turns into the figures.

Run it as root on a machine with one NVIDIA GPU, PyTorch, torchvision, Transformers, nvcc and a C compiler. Clients of
Outboard run with the machine's NVIDIA devices and driver hidden.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import report

HERE = Path(__file__).resolve().parent
STEADY = ["small-ops", "resnet50-train", "gpt2-train", "gpt2-generate"]
STEP_SECONDS = 180
# Ends the name of a path through the build that --before names.
BEFORE = " (before)"

# By figure, then by path: one value for each round.
Samples = dict[str, dict[str, list[float]]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, timeout=STEP_SECONDS).stdout.strip()


@contextmanager
def running(*command: object, stdout: int | None = subprocess.PIPE) -> Iterator["subprocess.Popen[str]"]:
    """Ends the process on the way out, or after a limit, so that a hang cannot hold the GPU."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=stdout, text=True) as process:
        watchdog = threading.Timer(10 * STEP_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.terminate()


class Rig:
    """A server, relays that add delay in front of it, and the command prefix for each path to the GPU."""

    def __init__(self, stack: ExitStack, options: argparse.Namespace) -> None:
        self.stack, self.programs, self.rounds, self.turns = stack, options.programs, options.rounds, options.turns
        self.options = options
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.samples: Samples = {}
        self.results: dict[str, dict[str, str]] = {}
        output("cc", "-O2", self.programs / "delay.c", "-pthread", "-o", self.folder / "delay")

        self.prefixes: dict[str, list[object]] = {} if options.before else {"local": []}
        self.prefixes |= self.serve(options.outboard, "server", options)
        if options.before:
            earlier = self.serve(options.before, "server-before", options)
            self.prefixes |= {path + BEFORE: prefix for path, prefix in earlier.items()}

    def serve(self, outboard: Path, name: str, options: argparse.Namespace) -> dict[str, list[object]]:
        """Starts a server, and gives the command prefix for each path to it."""
        state, port = ["--state-dir", self.folder / name], free_port()
        output(outboard, "serve", *state, "--listen", f"127.0.0.1:{port}", "--detach", *options.serve.split())
        self.stack.callback(output, outboard, "stop", *state)
        address = output(outboard, "token", "create", "bench", *state)
        servers = {"same host": f"unix:{self.folder}/{name}/outboard.sock"}
        for path in report.DELAYS_MS:
            servers[path] = address.replace(f":{port}/", f":{self.relay(port, path)}/")
        # Each build remembers its own answers, so that neither warms the other's start.
        run = ["env", f"XDG_CACHE_HOME={self.folder}/{name}-cache", self.programs / "without-gpu", outboard, "run"]
        return {path: [*run, "--server", server, "--"] for path, server in servers.items() if path in options.paths}

    def relay(self, port: int, path: str) -> int:
        if report.DELAYS_MS[path] == 0:
            return port
        front = free_port()
        self.stack.enter_context(running(self.folder / "delay", front, port, report.DELAYS_MS[path] * 1000))
        time.sleep(0.2)
        return front

    def record(self, path: str, line: str) -> None:
        """Takes a line of "name value unit [result]"."""
        print(f"{path:9} {line}", flush=True)
        name, value, _, *result = line.split()
        self.samples.setdefault(name, {}).setdefault(path, []).append(float(value))
        # Only the first turn starts from the seeded state.
        if result not in ([], ["-"]):
            self.results.setdefault(name, {}).setdefault(path, result[0])

    def read_turn(self, path: str, process: "subprocess.Popen[str]") -> list[str]:
        assert process.stdout
        lines: list[str] = []
        for line in process.stdout:
            if line == "ready\n":
                return lines
            lines.append(line.strip())
        sys.exit(f"the workloads ended early on the path '{path}'")

    def take_turn(self, path: str, process: "subprocess.Popen[str]") -> list[str]:
        assert process.stdin
        print(file=process.stdin, flush=True)
        return self.read_turn(path, process)

    def start(self, stack: ExitStack, path: str, rounds: int, names: list[str]) -> "subprocess.Popen[str]":
        command = [*self.prefixes[path], sys.executable, HERE / "turns.py", self.programs, rounds, *names]
        return stack.enter_context(running(*command))

    def steady(self) -> None:
        # A process keeps the speed that its place among the cores gives it, so a close comparison needs several.
        paths = list(self.prefixes) * self.options.processes
        with ExitStack() as stack:
            processes = [self.start(stack, path, self.turns, self.options.workloads) for path in paths]
            for path, process in zip(paths, processes, strict=True):
                self.read_turn(path, process)
            for _ in self.options.workloads:
                # All build their models at once, and none while another is measured.
                with ThreadPoolExecutor(len(processes)) as pool:
                    list(pool.map(self.take_turn, paths, processes))
                for path, process in list(zip(paths, processes, strict=True)) * self.turns:
                    for line in self.take_turn(path, process):
                        self.record(path, line)

    def first_result(self) -> None:
        """A new process for each sample. The first round only fills the caches."""
        for number in range(self.rounds + 1):
            with ExitStack() as stack:
                processes = {path: self.start(stack, path, 1, ["first-result"]) for path in self.prefixes}
                for path, process in processes.items():
                    self.read_turn(path, process)
                for path, process in processes.items():
                    for line in self.take_turn(path, process):
                        self.record(path, line if number else line.replace("first-result", "first-result-cold"))
                    # The server starts its next spare worker after a second.
                    time.sleep(0 if path == "local" else 1.5)

    def micro(self) -> None:
        output("nvcc", "-O2", "-arch=native", self.programs / "micro.cu", "-o", self.folder / "micro")
        output("cc", "-O2", HERE / "round_trip.c", "-o", self.folder / "round_trip")
        for path in [path for path in self.prefixes if not path.startswith("1 ms")] * self.rounds:
            for line in output(*self.prefixes[path], self.folder / "micro").splitlines():
                self.record(path, line)
            if path in report.DELAYS_MS:
                self.record(path, f"plain-tcp {self.tcp_rate(path):.3f} GB/s")
            if path == "loopback":
                self.record(path, output(self.folder / "round_trip"))

    def scale(self) -> None:
        output("nvcc", "-O2", "-arch=native", HERE / "scale.cu", "-o", self.folder / "scale")
        for path in [path for path in self.prefixes if path.startswith("same host")] * self.rounds:
            for line in output(*self.prefixes[path], self.folder / "scale").splitlines():
                self.record(path, line)

    def tcp_rate(self, path: str) -> float:
        """What one unencrypted stream carries on a path, from a buffer as large as micro.cu's into another."""
        source, sink = bytearray(b"x") * (256 << 20), memoryview(bytearray(b"y") * (256 << 20))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sender = socket.create_connection(("127.0.0.1", self.relay(listener.getsockname()[1], path)))
            receiver, _ = listener.accept()
        with sender, receiver:
            seconds = []
            for _ in range(4):
                start, thread = time.perf_counter(), threading.Thread(target=sender.sendall, args=[source])
                thread.start()
                receiver.recv_into(sink, len(sink), socket.MSG_WAITALL)
                seconds.append(time.perf_counter() - start)
                thread.join()
        return len(source) * 3 / sum(seconds[1:]) / 1e9


def comparison(samples: Samples) -> str:
    """Each figure's median over that of the earlier build, with the spread of the earlier build's own samples."""
    lines = []
    for name, paths in samples.items():
        for path, values in paths.items():
            if earlier := paths.get(path + BEFORE):
                usual = median(earlier)
                spread = f"{min(earlier) / usual:.2f} to {max(earlier) / usual:.2f}"
                lines.append(f"{name:24} {path:9} {median(values) / usual:.2f} of before ({usual:.4g}; {spread})")
    return "\n".join(lines)


def main() -> None:
    parts = {"first-result": Rig.first_result, "steady": Rig.steady, "micro": Rig.micro, "scale": Rig.scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outboard", type=Path, default=HERE.parent / "target/release/outboard")
    parser.add_argument("--before", type=Path, help="an earlier build, to measure in turns with this one")
    parser.add_argument("--out", type=Path, default=HERE / "speed.json", help="where the samples go")
    parser.add_argument("--rounds", type=int, default=3, help="of what takes a new process for each sample")
    parser.add_argument("--turns", type=int, default=7, help="of each steady workload on each path")
    parser.add_argument("--processes", type=int, default=1, help="of the steady workloads on each path")
    parser.add_argument("--workloads", nargs="+", choices=[*STEADY, "pinned-loader"], default=STEADY)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--paths", nargs="+", choices=report.PATHS, default=report.PATHS)
    parser.add_argument("--programs", type=Path, default=HERE, help="holds workloads.py, micro.cu and the tools")
    parser.add_argument("--serve", default="", help="more options for `outboard serve`")
    options = parser.parse_args()
    with ExitStack() as stack:
        rig = Rig(stack, options)
        gpu = output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
        for part in options.parts:
            parts[part](rig)
            run = {"gpu": gpu, "cores": os.cpu_count(), "samples": rig.samples, "results": rig.results}
            options.out.write_text(json.dumps(run) + "\n")
    print(comparison(rig.samples) if options.before else report.tables(rig.samples))
    if differing := {name: results for name, results in rig.results.items() if len(set(results.values())) > 1}:
        sys.exit(f"results differ between paths: {differing}")


if __name__ == "__main__":
    main()
