"""Profiles some steps of GPT-2's training. Prints each kernel's count and microseconds, by its name, as JSON."""

import json

import torch
from workloads import gpt2_training

STEPS = 3


def main() -> None:
    torch.manual_seed(0)
    step, _ = gpt2_training()
    for _ in range(STEPS):
        step()
    with torch.profiler.profile() as profiler:
        for _ in range(STEPS):
            step()
    kernels: dict[str, tuple[int, float]] = {}
    for kernel in (kernel for event in profiler.events() for kernel in event.kernels):
        if not kernel.name.startswith(("Memcpy ", "Memset ")):
            count, microseconds = kernels.get(kernel.name, (0, 0.0))
            kernels[kernel.name] = count + 1, microseconds + kernel.duration
    print(json.dumps(kernels))


if __name__ == "__main__":
    main()
