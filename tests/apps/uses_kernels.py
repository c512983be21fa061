"""Uses that compile their own kernels or call NVIDIA's libraries directly: CUDA C++, Triton, CuPy and cuda-python."""

import ctypes
import itertools
import subprocess
import tempfile
from pathlib import Path

from registry import report, rounds, use

SAXPY = """
extern "C" __global__ void saxpy(float a, const float *x, float *y) {
  y[threadIdx.x] += a * x[threadIdx.x];
}
"""


def report_from_program(name, *options):
    """Builds and runs a CUDA C++ program that prints a label and a number on each line.

    A program that is quick can stay for more rounds: it then ends each with an empty line, and waits for a line.
    """
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name(name)
        subprocess.run(["nvcc", "-arch=native", *options, source, "-o", f"{folder}/program"], check=True)
        with subprocess.Popen(
            [f"{folder}/program"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as program:
            later_rounds = itertools.islice(rounds(), 1, None)
            for line in program.stdout:
                if words := line.split():
                    report(words[0], int(words[1]))
                elif next(later_rounds, False):
                    print(file=program.stdin, flush=True)
                else:
                    program.stdin.close()
        assert program.returncode == 0


@use
def thrust_and_cub():
    report_from_program("thrust_cub.cu")


@use
def stored_pointers():
    report_from_program("stored_pointers.cu")


@use
def stored_pointers_relocatable():
    report_from_program("stored_pointers.cu", "-rdc=true")


@use
def triton_autotuning_and_descriptors():
    import torch
    import triton
    import triton_kernels
    from triton.tools.tensor_descriptor import TensorDescriptor

    torch.manual_seed(0)
    x = torch.randn(50_000).cuda()
    y = torch.empty_like(x)
    triton_kernels.scaled_sine[lambda choice: (triton.cdiv(len(x), choice["BLOCK"]),)](x, y, len(x))
    report("autotuned", y)

    triton.set_allocator(lambda size, _alignment, _stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b = torch.randn(2, 256, 256).half().cuda()
    c = torch.empty(256, 256, device="cuda")
    triton_kernels.product[4, 4](*(TensorDescriptor.from_tensor(t, [64, 64]) for t in (a, b)), c, 256, 64)
    report("product", c)
    torch.testing.assert_close(c.cpu(), a.cpu().float() @ b.cpu().float(), atol=1e-2, rtol=1e-2)


@use
def cupy_fft_and_solvers():
    import cupy
    import cupyx.scipy.linalg
    import numpy

    host = numpy.random.default_rng(0).normal(size=(60, 60))
    a, positive = cupy.asarray(host), cupy.asarray(host @ host.T + numpy.eye(60))
    report("fft2", cupy.fft.fft2(a).get().view(float))
    report("prime-length fft", cupy.fft.rfft(a, 127).get().view(float))
    report("solve", cupy.linalg.solve(a, positive))
    report("qr", cupy.linalg.qr(a)[1])
    report("svd", cupy.linalg.svd(a, compute_uv=False))
    report("eigh", cupy.linalg.eigvalsh(positive))
    report("lu", cupyx.scipy.linalg.lu_factor(a)[0])
    report("curand", cupy.random.RandomState(0).standard_normal(1000))


@use
def cupy_sparse():
    import cupy
    import cupyx.scipy.sparse.linalg
    import numpy
    import scipy.sparse

    host = scipy.sparse.diags([-1.0, 4.0, -1.0], [-1, 0, 1], (200, 200), "csr")
    a, b = cupyx.scipy.sparse.csr_matrix(host), cupy.asarray(numpy.random.default_rng(0).normal(size=200))
    report("times a vector", a @ b)
    report("times itself", (a @ a).toarray())
    report("transposed", a.tocsc().indices)
    report("conjugate gradients", cupyx.scipy.sparse.linalg.cg(a, b, maxiter=8)[0])
    report("direct solution", cupyx.scipy.sparse.linalg.spsolve(a, b))


@use
def cupy_textures_and_managed_pool():
    import cupy
    import cupyx.scipy.ndimage
    import numpy

    image = cupy.asarray(numpy.random.default_rng(0).random((64, 64), "float32"))
    turn = cupy.asarray(numpy.array([[0.8, 0.6, 0], [-0.6, 0.8, 20], [0, 0, 1]], "float32"))
    report("texture", cupyx.scipy.ndimage.affine_transform(image, turn, order=1, texture_memory=True))
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
    seen = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        ordered = cupy.sort(image.ravel() * 2)
        stream.launch_host_func(seen.append, 1)
        stream.synchronize()
    report("host function", seen)
    report("managed, read in place", list((ctypes.c_float * ordered.size).from_address(ordered.data.ptr)))


@use
def cuda_bindings_with_nvrtc():
    import numpy
    from cuda.bindings import driver, nvrtc

    def ok(result):
        assert int(result[0]) == 0, result[0]
        return result[1] if len(result) > 1 else None

    ok(driver.cuInit(0))
    ok(driver.cuCtxSetCurrent(ok(driver.cuDevicePrimaryCtxRetain(ok(driver.cuDeviceGet(0))))))
    program = ok(nvrtc.nvrtcCreateProgram(SAXPY.encode(), b"saxpy.cu", 0, [], []))
    ok(nvrtc.nvrtcCompileProgram(program, 0, []))
    ptx = b" " * ok(nvrtc.nvrtcGetPTXSize(program))
    ok(nvrtc.nvrtcGetPTX(program, ptx))
    kernel = ok(driver.cuModuleGetFunction(ok(driver.cuModuleLoadData(ptx)), b"saxpy"))

    host = numpy.arange(256, dtype="float32")
    stream = ok(driver.cuStreamCreate(0))
    x, y = (ok(driver.cuMemAllocAsync(host.nbytes, stream)) for _ in range(2))
    for target in (x, y):
        ok(driver.cuMemcpyHtoDAsync(target, host.ctypes.data, host.nbytes, stream))
    ok(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    arguments = (0.5, int(x), int(y)), (ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p)
    ok(driver.cuLaunchKernel(kernel, 1, 1, 1, 256, 1, 1, 0, stream, arguments, 0))
    graph = ok(driver.cuGraphInstantiate(ok(driver.cuStreamEndCapture(stream)), 0))
    for _ in range(4):
        ok(driver.cuGraphLaunch(graph, stream))
    ok(driver.cuStreamSynchronize(stream))
    ok(driver.cuMemcpyDtoH(host.ctypes.data, y, host.nbytes))
    report("y", host)
    assert (host == 3 * numpy.arange(256)).all()


@use
def cuda_core():
    import numpy
    from cuda import core

    device = core.Device()
    device.set_current()
    stream = device.create_stream()
    options = core.ProgramOptions(arch=f"sm_{device.arch}")
    kernel = core.Program(SAXPY, "c++", options).compile("cubin").get_kernel("saxpy")
    pinned = core.LegacyPinnedMemoryResource().allocate(1024)
    host = numpy.ctypeslib.as_array((ctypes.c_float * 256).from_address(int(pinned.handle)))
    host[:] = numpy.arange(256)
    x = device.allocate(1024, stream=stream)
    x.copy_from(pinned, stream=stream)
    core.launch(stream, core.LaunchConfig(grid=1, block=256), kernel, numpy.float32(2), x, pinned)
    stream.record().sync()
    report("y, written to pinned memory", host)
    report("properties", [device.properties.multiprocessor_count, kernel.attributes.num_regs])
    assert (host == 3 * numpy.arange(256)).all()
