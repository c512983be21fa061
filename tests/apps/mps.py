#!/usr/bin/env python3
"""Checks that a tenant's memory limit, swapping, moving, parking and restarts hold under NVIDIA's own MPS.

It needs a GPU, its MPS and PyTorch, and starts two servers of its own.
"""

import argparse
import contextlib
import itertools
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


def serve(stack, outboard, limit):
    """Starts a server. Gives the options that name it to its owner, and the address of a token that asks for MPS."""
    state = ["--state-dir", stack.enter_context(tempfile.TemporaryDirectory())]
    output(outboard, "serve", *state, "--listen", "127.0.0.1:0", "--gpu-memory", CARD, "--swap", "24G", "--detach")
    stack.callback(output, outboard, "stop", *state)
    return state, output(outboard, "token", "create", "test", "--mps", "on", "--memory", limit, *state)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", help="the program to test")
    outboard = parser.parse_args().outboard
    with contextlib.ExitStack() as stack:
        state, address = serve(stack, outboard, LIMIT)
        other_state, other_address = serve(stack, outboard, "all")
        pool = ["--server", f"{address},{other_address}"]
        turns = itertools.count(1)

        def start(expected):
            run = ["timeout", str(RUN_SECONDS), outboard, "run", "--server", address, "--", sys.executable]
            program = stack.enter_context(
                subprocess.Popen([*run, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            assert (said := program.stdout.readline().strip()) == expected, said
            return program

        def take_turn():
            turn = next(turns)
            for step, program in enumerate(programs, 1):
                print(step, file=program.stdin, flush=True)
                assert (said := program.stdout.readline().split()) == [str(turn * step)] * 2, said

        first = start("ready")
        start("no room")
        output(outboard, "token", "update", "test", "--memory", "all", *state)
        programs = [first, start("ready")]
        for _ in range(3):
            take_turn()
        sessions = json.loads(output(outboard, "ps", "--json", *state))["sessions"]
        swapped_gib = sum(gpu["swapped_bytes"] for session in sessions for gpu in session["gpus"]) / (1 << 30)
        assert swapped_gib > 0.5, sessions
        users = output("nvidia-smi", "--query-compute-apps=name", "--format=csv,noheader")
        assert "nvidia-cuda-mps-server" in users, users
        print(f"the limit held, and both programs kept their data with {swapped_gib:.1f} GiB swapped out", flush=True)

        for server in other_state, state:
            for action in "move", "park":
                for session in sessions:
                    print(output(outboard, action, session["id"], *pool), flush=True)
                take_turn()
            output(outboard, "restart", *server)
            take_turn()
    print("both kept their data through two moves, parks and restarts")


if __name__ == "__main__":
    main()
