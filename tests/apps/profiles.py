"""Checks what PyTorch's and JAX's profilers show of the GPU, on any `libcuda.so.1`.

Usage: profiles.py torch|jax...
"""

import glob
import os
import sys
import tempfile

from registry import run_case


def torch_profiler():
    import torch
    from torch.profiler import ProfilerActivity, profile, record_function

    weights = torch.ones(512, 512, device="cuda", requires_grad=True)
    # PyTorch 2.11 clears a tensor with a kernel, and so has no memset to show.
    memsets = [] if torch.__version__.startswith("2.11.") else [("aten::zero_", "Memset (Device)")]
    # The second profile of a process must be as whole as the first.
    for _ in range(2):
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler, record_function("step"):
            batch = torch.ones(512, 512).cuda()
            (batch + weights).relu().sum().backward()
            batch.zero_()
            batch.cpu()
        work = [(event.name, kernel.name) for event in profiler.events() for kernel in event.kernels]
        for operator, part in [
            ("aten::copy_", "Memcpy HtoD (Pageable -> Device)"),
            ("aten::add", "CUDAFunctor_add<float>"),
            ("aten::sum", "reduce_kernel"),
            # This one is launched by another thread.
            ("aten::threshold_backward", "elementwise_kernel"),
            *memsets,
            ("aten::copy_", "Memcpy DtoH (Device -> Pageable)"),
        ]:
            assert sum(name == operator and part in kernel for name, kernel in work) == 1, (operator, part, work)

        on_gpu = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        [kernel] = [event for event in on_gpu if "CUDAFunctor_add<float>" in event.name][:1]
        [operator] = [event for event in profiler.events() if event.name == "aten::add"]
        [download] = [event for event in on_gpu if "DtoH" in event.name]
        assert operator.time_range.start <= kernel.time_range.start < kernel.time_range.end <= download.time_range.start
        assert any(event.name == "step" for event in on_gpu)


def jax_profiler():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import numpy

    @jax.jit
    def step(values):
        with jax.named_scope("mine"):
            return jax.numpy.sin(values) * 2

    values = numpy.ones(1024, numpy.float32)
    step(jax.device_put(values)).block_until_ready()
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                numpy.asarray(step(jax.device_put(values)))
            [path] = glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)
            plane = jax.profiler.ProfileData.from_file(path).find_plane_with_name("/device:GPU:0")
        events = sorted((event for line in plane.lines for event in line.events), key=lambda event: event.start_ns)
        assert len(events) == 3, [event.name for event in events]
        by_name = {event.name: dict(event.stats) for event in events}
        assert "size:4096" in by_name.pop("MemcpyH2D")["memcpy_details"]
        assert "size:4096" in by_name.pop("MemcpyD2H")["memcpy_details"]
        [kernel] = by_name.values()
        assert kernel["name"].startswith("jit(step)/mine"), kernel


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run_case({"torch": torch_profiler, "jax": jax_profiler}[name])
        print(name, "ok", flush=True)
