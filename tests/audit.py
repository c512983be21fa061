#!/usr/bin/env python3
"""On a real GPU, with PyTorch: the audit spares programs that fit their limit and ends one that does not, and a
sandboxed driver keeps compiled code in its tenant's folder. It takes about a minute."""

import argparse
import contextlib
import ctypes
import re
import sys
import time
from pathlib import Path

from rig.processes import Process
from rig.targets import serve

GIB = 1 << 30
# More than the audits that a worker must fail.
AUDITS_S = 6
HEAD = ".version 7.0\n.target sm_70\n.address_size 64\n"


def call(name: str, *arguments: object) -> None:
    result = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if result:
        sys.exit(f"{name} gave {result}")


def load(ptx: str) -> ctypes.c_void_p:
    context, module = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), (HEAD + ptx).encode())
    return module


def honest() -> None:
    """Has large stacks, a large heap and many libraries' code, and allocates all that is left."""
    import torch

    module, function = load(".visible .entry nothing() { ret; }"), ctypes.c_void_p()
    call("cuModuleGetFunction", ctypes.byref(function), module, b"nothing")
    call("cuCtxSetLimit", 0, ctypes.c_size_t(12 << 10))
    call("cuCtxSetLimit", 2, ctypes.c_size_t(GIB))
    square = torch.rand(512, 512, device="cuda", requires_grad=True)
    images = (square @ square).reshape(4, 4, 128, 128)
    torch.nn.Conv2d(4, 8, 3).cuda()(images).sum().backward()
    torch.linalg.svd(torch.fft.fft2(square.detach()))
    held = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            held.append(torch.ones(128 << 20, dtype=torch.uint8, device="cuda"))
    time.sleep(AUDITS_S)
    print(f"held {len(held) / 8} GiB")
    sys.exit(held[-1][-1].item() != 1)


def greedy() -> None:
    """Takes twice its limit as modules' variables, for which no worker asks."""
    for number in range(16):
        module = load(f".visible .global .b8 vast{number}[{GIB}];")
        call("cuModuleGetGlobal_v2", ctypes.byref(ctypes.c_uint64()), None, module, f"vast{number}".encode())
    time.sleep(AUDITS_S)
    load(".visible .entry late() { ret; }")


def check(outboard: Path) -> bool:
    verdicts = {}
    with serve(outboard, "gpu", {"OUTBOARD_LOG": "debug"}) as server:
        statuses = {}
        for program in ("honest", "greedy"):
            run = [str(outboard), "run", "--server", server.create_token(program, "--memory", "8G"), "--"]
            with Process([*run, sys.executable, __file__, "--be", program], server.env) as client:
                statuses[program] = client.wait(120)
                print(f"{program}: status {statuses[program]}\n{client.output()}")
        log = server.process.output()
        kept = [file.relative_to(server.state_dir / "jit") for file in server.state_dir.glob("jit/*/**/*")]
    print(*re.findall(r".*(?:workers run|audited| ended).*", log), sep="\n")
    print("held and granted MiB:", [(int(a) >> 20, int(b) >> 20) for a, b in re.findall(r"holds (\d+).* (\d+)", log)])
    owners = {bytes.fromhex(str(file).split("-")[0]).decode() for file in kept}
    verdicts["the whole sandbox is on"] = "workers run as" in log and "does not work here" not in log
    verdicts["the GPU is audited"] = "is audited" in log
    verdicts["the honest program lives"] = statuses["honest"] == 0
    verdicts["the greedy one is ended"] = statuses["greedy"] != 0 and log.count("its worker held") == 1
    verdicts[f"tenants keep their compiled code (folders in use: {owners})"] = "honest" in owners
    for what, holds in verdicts.items():
        print("ok  " if holds else "FAIL", what)
    return all(verdicts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outboard", type=Path, default=Path("target/release/outboard"))
    parser.add_argument("--be", choices=["honest", "greedy"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be:
        {"honest": honest, "greedy": greedy}[options.be]()
    else:
        sys.exit(not check(options.outboard.resolve()))
