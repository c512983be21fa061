"""What people do with a GPU, one small checked case each.

Usage: apps.py             runs every case, each in its own process, and ends on "N passed, N failed"
       apps.py NAME...     runs those cases only
       apps.py --case NAME runs one case in this process
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from registry import run_case

CASES = {}


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def close(actual, expected, tolerance=1e-3):
    error = ((actual.cpu().to(expected.dtype) - expected).norm() / expected.norm()).item()
    assert error < tolerance, f"relative error {error}"


@case
def nvidia_smi():
    assert "MiB" in subprocess.check_output(["nvidia-smi"], text=True)
    query = ["nvidia-smi", "--query-gpu=name,memory.total,utilization.gpu", "--format=csv,noheader"]
    assert subprocess.check_output(query, text=True).count(",") >= 2
    assert "FB Memory Usage" in subprocess.check_output(["nvidia-smi", "-q"], text=True)


@case
def torch_libraries():
    import torch

    f = torch.nn.functional
    a = torch.randn(256, 256, dtype=torch.float64)
    close(a.cuda() @ a.cuda(), a @ a)
    close(a.cuda().bfloat16() @ a.cuda().bfloat16(), a @ a, 2e-2)
    close(torch.fft.fft2(a.cuda()), torch.fft.fft2(a))
    close(torch.linalg.svdvals(a.cuda()), torch.linalg.svdvals(a))
    close(torch.sparse.mm(a.relu().to_sparse_csr().cuda(), a.cuda()), a.relu() @ a)
    x, w = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3)
    close(f.conv2d(x.cuda().half(), w.cuda().half()), f.conv2d(x, w), 1e-2)
    q = x.cuda().half()
    close(f.scaled_dot_product_attention(q, q, q), f.scaled_dot_product_attention(x, x, x), 1e-2)


@case
def torch_compile():
    import torch

    def f(x):
        return (x @ x).sin().softmax(-1)

    compiled = torch.compile(f, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(64, 64)
        close(compiled(x.cuda()), f(x), 1e-2)


@case
def graph_with_host_copies():
    import torch

    source, sink = torch.zeros(1024).pin_memory(), torch.zeros(1024).pin_memory()
    x = torch.zeros(1024, device="cuda").mul_(2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sink.copy_(x.copy_(source, non_blocking=True).mul_(2), non_blocking=True)
    for value in (1, 2, 3):
        source.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        assert sink.eq(2 * value).all()


@case
def streams_and_events():
    import torch

    side, out = torch.cuda.Stream(), torch.zeros(1 << 20).pin_memory()
    start, done = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(side):
        start.record()
        torch.cuda._sleep(200_000_000)
        out.copy_(torch.full((1 << 20,), 7.0, device="cuda"), non_blocking=True)
        done.record()
    while not done.query():
        pass
    assert out.eq(7).all() and start.elapsed_time(done) > 50


@case
def forked_data_loader():
    import torch

    total = torch.zeros((), device="cuda")
    data = torch.utils.data.TensorDataset(torch.ones(512, 1000))
    for (batch,) in torch.utils.data.DataLoader(data, 32, num_workers=2, pin_memory=True):
        total += batch.cuda(non_blocking=True).sum()
    assert total.item() == 512_000


def churn(allocator):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    import torch

    for mebibytes in (1, 300, 20, 900):
        assert torch.ones(mebibytes << 20, dtype=torch.uint8, device="cuda").sum().item() == mebibytes << 20
        torch.cuda.empty_cache()


@case
def expandable_segments():
    churn("expandable_segments:True")


@case
def stream_ordered_allocator():
    churn("backend:cudaMallocAsync")


@case
def out_of_memory_recovers():
    import torch

    try:
        torch.empty(1 << 41, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        assert torch.ones(8, device="cuda").sum().item() == 8
    else:
        raise AssertionError("2 TiB were granted")


@case
def device_assert_is_reported():
    code = "import torch; torch.ones(4, device='cuda')[torch.tensor([9], device='cuda')].item()"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 1 and "device-side assert" in run.stderr and "out of bounds" in run.stderr, run.stderr[
        -300:
    ]


@case
def nccl_all_reduce():
    import tempfile

    import torch
    import torch.distributed as dist

    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", f"file://{tempfile.mkdtemp()}/store", rank=0, world_size=1)
    x = torch.arange(8.0, device="cuda")
    dist.all_reduce(x)
    assert x.sum().item() == 28
    dist.destroy_process_group()


def double_in_place(tensor):
    assert tensor.mul_(2).sum().item() == 16


@case
def tensor_shared_between_processes():
    import torch

    x = torch.ones(8, device="cuda")
    child = torch.multiprocessing.get_context("spawn").Process(target=double_in_place, args=(x,))
    child.start()
    child.join()
    assert child.exitcode == 0 and x.sum().item() == 16


@case
def jax_jit():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import numpy

    assert jax.default_backend() == "gpu"
    x = numpy.random.default_rng(0).normal(size=(128, 128)).astype("float32")
    gradient = jax.jit(jax.grad(lambda w: ((x @ w) ** 2).sum()))(x)
    expected = 2 * x.T @ (x @ x)
    assert numpy.linalg.norm(gradient - expected) < 1e-2 * numpy.linalg.norm(expected)


@case
def cupy_raw_kernel():
    import cupy

    x = cupy.random.default_rng(0).random(1024, dtype=cupy.float32)
    before = x.get()
    cupy.RawKernel('extern "C" __global__ void k(float *x) { x[threadIdx.x] += 1; }', "k")((1,), (1024,), (x,))
    assert (cupy.sort(x).get() == sorted(before + 1)).all()


def add_one_in_place(allocate):
    import ctypes

    import cupy
    import numpy

    add_one = cupy.RawKernel('extern "C" __global__ void k(float *x) { x[threadIdx.x] += 1; }', "k")
    address = allocate(cupy.cuda.runtime)
    x = numpy.ctypeslib.as_array((ctypes.c_float * 1024).from_address(address))
    for value in (1, 5):
        x[:] = value
        add_one((1,), (1024,), (numpy.uint64(address),))
        cupy.cuda.runtime.deviceSynchronize()
        assert (x == value + 1).all()


@case
def mapped_memory():
    add_one_in_place(lambda runtime: runtime.hostAlloc(4096, runtime.hostAllocMapped))


@case
def managed_memory():
    add_one_in_place(lambda runtime: runtime.mallocManaged(4096))


def passes(name):
    start = time.perf_counter()
    limit = os.environ.get("CASE_SECONDS", "120")
    command = ["timeout", "-k", "2", limit, sys.executable, __file__, "--case", name]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    cause = f"exit {run.returncode}: {run.stderr.strip()[-200:]!r}" if run.returncode else ""
    print(f"{'FAIL' if cause else 'ok  '} {name} {time.perf_counter() - start:.0f}s {cause}\n", end="", flush=True)
    return not cause


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        run_case(CASES[sys.argv[2]])
    else:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(passes, sys.argv[1:] or CASES))
        print(f"{sum(results)} passed, {results.count(False)} failed")
        sys.exit(not all(results))
