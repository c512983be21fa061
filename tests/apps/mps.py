#!/usr/bin/env python3
"""Checks that a tenant's memory limit and swapping hold under NVIDIA's own MPS.

It needs a GPU, its MPS and PyTorch, and starts a server of its own.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile

RUN_SECONDS = 120
# Two such programs pass their tenant's limit, and do not fit on the server's part of the card.
CARD, LIMIT, PROGRAM_GIB = "8G", "6G", 4
PROGRAM = f"""
import sys, torch
try:
    values = torch.zeros({PROGRAM_GIB} << 28, dtype=torch.int32, device="cuda")
except torch.OutOfMemoryError:
    sys.exit(print("no room"))
print("ready", flush=True)
for line in sys.stdin:
    values += int(line)
    print(*(int(end) for end in torch.aminmax(values)), flush=True)
"""


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=RUN_SECONDS).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", help="the program to test")
    outboard = parser.parse_args().outboard
    with contextlib.ExitStack() as stack:
        state = ["--state-dir", stack.enter_context(tempfile.TemporaryDirectory())]
        output(outboard, "serve", *state, "--listen", "127.0.0.1:0", "--gpu-memory", CARD, "--swap", "24G", "--detach")
        stack.callback(output, outboard, "stop", *state)
        address = output(outboard, "token", "create", "test", "--mps", "on", "--memory", LIMIT, *state)

        def start(expected):
            run = ["timeout", str(RUN_SECONDS), outboard, "run", "--server", address, "--", sys.executable]
            program = stack.enter_context(
                subprocess.Popen([*run, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            assert (said := program.stdout.readline().strip()) == expected, said
            return program

        first = start("ready")
        start("no room")
        output(outboard, "token", "update", "test", "--memory", "all", *state)
        programs = [first, start("ready")]
        for turn in range(1, 4):
            for step, program in enumerate(programs, 1):
                print(step, file=program.stdin, flush=True)
                assert (said := program.stdout.readline().split()) == [str(turn * step)] * 2, said
        sessions = json.loads(output(outboard, "ps", "--json", *state))["sessions"]
        swapped_gib = sum(gpu["swapped_bytes"] for session in sessions for gpu in session["gpus"]) / (1 << 30)
        assert swapped_gib > 0.5, sessions
        users = output("nvidia-smi", "--query-compute-apps=name", "--format=csv,noheader")
        assert "nvidia-cuda-mps-server" in users, users
    print(f"the limit held, and both programs kept their data with {swapped_gib:.1f} GiB swapped out")


if __name__ == "__main__":
    main()
