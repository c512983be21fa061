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
    # The GPU's own events are counted, so that it does not matter to which operators PyTorch ties a kernel.
    for event in profiler.events():
        is_work = event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        if is_work and not event.name.startswith(("Memcpy ", "Memset ")):
            count, microseconds = kernels.get(event.name, (0, 0.0))
            kernels[event.name] = count + 1, microseconds + event.time_range.elapsed_us()
    print(json.dumps(kernels))


if __name__ == "__main__":
    main()
