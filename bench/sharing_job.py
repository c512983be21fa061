"""The program that bench/sharing.py runs. It reads one order a line, and answers each with one line of JSON."""

import ctypes
import hashlib
import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

STEPS_PER_WAIT = 10


class Torch:
    """Every step rewrites one block of the held memory, and multiplies two matrices."""

    BLOCK_BYTES = 128 << 20
    # The three matrices, and what the libraries allocate.
    OTHER_BYTES = 512 << 20

    def __init__(self) -> None:
        import torch

        self.torch = torch
        torch.manual_seed(1)
        self.matrices = [torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
        self.small = torch.zeros(64, device="cuda")
        self.blocks: list[Any] = []

    def hold(self, size_bytes: int) -> None:
        self.blocks = []
        self.torch.cuda.empty_cache()
        for number in range(max(1, (size_bytes - self.OTHER_BYTES) // self.BLOCK_BYTES)):
            self.blocks.append(self.torch.arange(self.BLOCK_BYTES // 8, device="cuda").mul_(2 * number + 1))

    def step(self, number: int) -> None:
        self.blocks[number % len(self.blocks)].mul_(3).add_(number)
        self.torch.mm(self.matrices[0], self.matrices[1], out=self.matrices[2])

    def infer(self, number: int) -> None:
        self.small.add_(self.blocks[number % len(self.blocks)].sum())
        self.torch.mm(self.matrices[0], self.matrices[1], out=self.matrices[2])

    def launch(self) -> None:
        self.small.add_(1)

    def wait(self) -> None:
        self.torch.cuda.synchronize()

    def contents(self) -> bytes:
        sums = [block.sum() for block in self.blocks] + [self.matrices[2].view(self.torch.int64).sum()]
        return str(self.torch.stack(sums).tolist()).encode()

    def link_rate(self, ways: int) -> float:
        """Bytes a second in each direction: to the card alone, or with both ways in use."""
        torch, size_bytes, rounds = self.torch, 512 << 20, 16
        host = [torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        card = [torch.empty(size_bytes, dtype=torch.uint8, device="cuda") for _ in range(2)]
        directions = [(torch.cuda.Stream(), card[0], host[0]), (torch.cuda.Stream(), host[1], card[1])][:ways]

        def copy() -> None:
            for stream, to, source in directions * rounds:
                with torch.cuda.stream(stream):
                    to.copy_(source, non_blocking=True)
            self.wait()

        copy()
        return size_bytes * rounds / timed(copy)


class Plain:
    """The same with the driver's calls alone, for the simulator. A step fills a part of one block."""

    BLOCK_BYTES = 8 << 20
    PARTS = 4

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.blocks: list[int] = []
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.driver, name)(*(ctypes.c_uint64(it) if type(it) is int else it for it in arguments)):
            raise RuntimeError(f"{name} gave error {status}")

    def hold(self, size_bytes: int) -> None:
        while self.blocks:
            self.call("cuMemFree_v2", self.blocks.pop())
        for number in range(max(1, size_bytes // self.BLOCK_BYTES)):
            address = ctypes.c_uint64()
            self.call("cuMemAlloc_v2", ctypes.byref(address), self.BLOCK_BYTES)
            self.call("cuMemsetD32_v2", address, number, self.BLOCK_BYTES // 4)
            self.blocks.append(address.value)

    def step(self, number: int) -> None:
        self.call("cuMemsetD32_v2", self.blocks[number % len(self.blocks)], number, self.BLOCK_BYTES // 4 // self.PARTS)

    def infer(self, number: int) -> None:
        self.call("cuMemcpyDtoD_v2", self.blocks[0] + 4, self.blocks[number % len(self.blocks)], 4)

    def launch(self) -> None:
        self.call("cuMemsetD32_v2", self.blocks[0], 0, 1)

    def wait(self) -> None:
        self.call("cuCtxSynchronize")

    def contents(self) -> bytes:
        def word(address: int) -> bytes:
            buffer = ctypes.create_string_buffer(4)
            self.call("cuMemcpyDtoH_v2", buffer, address, 4)
            return buffer.raw

        return b"".join(word(block + offset) for block in self.blocks for offset in (0, self.BLOCK_BYTES - 4))

    def link_rate(self, ways: int) -> float:
        raise RuntimeError("a simulated GPU has no link to measure")


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


class Orders:
    def __init__(self, gpu: Torch | Plain) -> None:
        self.gpu = gpu

    def hold(self, size_bytes: int) -> None:
        self.gpu.hold(size_bytes)
        self.gpu.wait()

    def batch(self, first: int) -> None:
        for number in range(first, first + STEPS_PER_WAIT):
            self.gpu.step(number)
        self.gpu.wait()

    def digest(self) -> str:
        return hashlib.sha256(self.gpu.contents()).hexdigest()[:16]

    def spin(self, seconds: float) -> list[float]:
        """When each batch of steps ended."""
        times = [time.monotonic()]
        while times[-1] - times[0] < seconds:
            self.batch((len(times) - 1) * STEPS_PER_WAIT)
            times.append(time.monotonic())
        return times[1:]

    def serve(self, seconds: float) -> str:
        """Only reads the held memory, as a model that infers does."""
        end = time.monotonic() + seconds
        for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            self.gpu.infer(number)
            self.gpu.wait()
        return self.digest()

    def job_for(self, size_bytes: int, seconds: float) -> tuple[int, str]:
        """A whole job of about this length. Gives its batches and its result."""
        self.hold(size_bytes)
        return len(self.spin(seconds)), self.digest()

    def job(self, size_bytes: int, batches: int) -> str:
        self.hold(size_bytes)
        for batch in range(batches):
            self.batch(batch * STEPS_PER_WAIT)
        return self.digest()

    def launch_rate(self, count: int) -> float:
        def launches() -> None:
            for _ in range(count):
                self.gpu.launch()
            self.gpu.wait()

        return count / timed(launches)

    def link_rate(self, ways: int) -> float:
        return self.gpu.link_rate(ways)


def main() -> None:
    orders = Orders(Torch() if sys.argv[1] == "torch" else Plain())
    orders.job(0, 1)
    print("null", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(orders, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
