"""Checks of NVML through ctypes. The first argument names one, and the rest are its arguments."""

import ctypes as c
import errno
import os
import sys

MIB = 1 << 20
UNINITIALIZED, INVALID, UNSUPPORTED, REFUSED, NOT_FOUND, TOO_SMALL, NO_DRIVER, LOST, VERSION = (
    1,
    2,
    3,
    4,
    6,
    7,
    9,
    15,
    25,
)
nvml = c.CDLL("libnvidia-ml.so.1")


def get(call, kind, *inputs):
    value = kind()
    assert (result := call(*inputs, c.byref(value))) == 0, (call.__name__, result)
    return value


def text(call, *inputs):
    buffer = c.create_string_buffer(96)
    assert call(*inputs, buffer, 96) == 0
    return buffer.value


def gpus():
    assert nvml.nvmlInit_v2() == 0
    count = get(nvml.nvmlDeviceGetCount_v2, c.c_uint).value
    return [get(nvml.nvmlDeviceGetHandleByIndex_v2, c.c_void_p, index) for index in range(count)]


def start_cuda():
    cuda, context = c.CDLL("libcuda.so.1"), c.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
    return cuda


def memory(gpu):
    return list(get(nvml.nvmlDeviceGetMemoryInfo, c.c_uint64 * 3, gpu))


def ids(expected):
    devices, cuda = gpus(), start_cuda()
    assert len(devices) == get(cuda.cuDeviceGetCount, c.c_int).value == int(expected)
    for index, gpu in enumerate(devices):
        uuid, bus = c.create_string_buffer(16), c.create_string_buffer(32)
        assert cuda.cuDeviceGetUuid_v2(uuid, index) == cuda.cuDeviceGetPCIBusId(bus, 32, index) == 0
        spelt = text(nvml.nvmlDeviceGetUUID, gpu)
        assert spelt[4:].replace(b"-", b"").decode() == uuid.raw.hex()
        assert get(nvml.nvmlDeviceGetHandleByUUID, c.c_void_p, spelt).value == gpu.value
        assert get(nvml.nvmlDeviceGetHandleByPciBusId_v2, c.c_void_p, bus).value == gpu.value
        assert get(nvml.nvmlDeviceGetPciInfo_v3, c.c_char * 68, gpu).value.lower() == bus.value.lower()
    print([[get(nvml.nvmlDeviceGetP2PStatus, c.c_uint, a, b, 0).value for b in devices] for a in devices])


def one_story(total_mib):
    (gpu,), cuda = gpus(), start_cuda()
    assert memory(gpu) == [int(total_mib) * MIB, int(total_mib) * MIB, 0]
    for held in (256 * MIB, 512 * MIB):
        free, total = c.c_size_t(), c.c_size_t()
        assert cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(256 * MIB)) == 0
        assert cuda.cuMemGetInfo_v2(c.byref(free), c.byref(total)) == 0
        assert memory(gpu) == [total.value, free.value, held]
        newer = (c.c_uint64 * 5)(2 << 24 | 40)
        assert nvml.nvmlDeviceGetMemoryInfo_v2(gpu, newer) == 0
        assert newer[1:] == [total.value, 0, free.value, held]


def programs():
    (gpu,), count, entries = gpus(), c.c_uint(0), (c.c_uint64 * 3 * 8)()
    result = nvml.nvmlDeviceGetComputeRunningProcesses_v3(gpu, c.byref(count), None)
    assert result == (TOO_SMALL if count.value else 0)
    assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(gpu, c.byref(count), entries) == 0
    for word, used, _ in entries[: count.value]:
        pid = word & 0xFFFFFFFF
        print(pid, used // MIB, os.path.basename(text(nvml.nvmlSystemGetProcessName, pid).decode()))


def states(*exports):
    assert [name for name in exports if not hasattr(nvml, name)] == []
    number = c.c_uint(77)
    assert nvml.nvmlDeviceGetCount_v2(c.byref(number)) == nvml.nvmlShutdown() == UNINITIALIZED
    (gpu,) = gpus()
    assert nvml.nvmlInitWithFlags(1) == nvml.nvmlShutdown() == 0
    assert nvml.nvmlDeviceGetCount_v2(None) == nvml.nvmlDeviceGetPowerUsage(gpu, None) == INVALID
    assert nvml.nvmlDeviceGetIndex(c.c_void_p(8), c.byref(number)) == INVALID
    assert nvml.nvmlDeviceGetName(gpu, c.create_string_buffer(4), 4) == TOO_SMALL
    assert nvml.nvmlDeviceGetHandleByPciBusId_v2(b"ffff:ff:1f.0", c.byref(c.c_void_p())) == NOT_FOUND
    assert nvml.nvmlDeviceGetMemoryInfo_v2(gpu, (c.c_uint64 * 5)()) == VERSION
    assert nvml.nvmlDeviceSetPowerManagementLimit(gpu, 1) == nvml.nvmlDeviceResetGpuLockedClocks(gpu) == REFUSED
    assert nvml.nvmlDeviceGetPowerUsage(gpu, c.byref(number)) == UNSUPPORTED
    assert number.value == 77
    field = (c.c_uint * 10)(91)
    assert (nvml.nvmlDeviceGetFieldValues(gpu, 1, field), field[7]) == (0, UNSUPPORTED)
    assert nvml.nvmlShutdown() == 0
    assert nvml.nvmlDeviceGetIndex(gpu, c.byref(number)) == UNINITIALIZED
    assert gpus()[0].value == gpu.value


def forks():
    (gpu,) = gpus()
    total = memory(gpu)[0]
    child = os.fork()
    assert [memory(gpu)[0] for _ in range(50)] == [total] * 50
    if child == 0:
        start_cuda()
        sys.exit(nvml.nvmlShutdown())
    assert os.waitpid(child, 0)[1] == 0
    assert memory(gpu)[0] == total


def closed_descriptors():
    """A daemon closes descriptors 0 to 2, and may still print to them."""
    report = os.dup(1)
    sys.stderr = os.fdopen(os.dup(2), "w")
    # The first round finds the GPUs, and the second only connects again.
    for _ in range(2):
        os.closerange(0, 3)
        (gpu,) = gpus()
        total = memory(gpu)[0]
        for descriptor in range(3):
            try:
                os.write(descriptor, b"a line of the program\n")
                raise AssertionError(f"descriptor {descriptor} took the program's output")
            except OSError as error:
                assert error.errno == errno.EBADF, error
        assert memory(gpu)[0] == total
        assert nvml.nvmlShutdown() == 0
    os.write(report, b"done\n")


def outage():
    nvml.nvmlErrorString.restype = c.c_char_p
    assert nvml.nvmlInit_v2() == NO_DRIVER
    input(nvml.nvmlErrorString(NO_DRIVER).decode() + "\n")
    (gpu,) = gpus()
    input("up\n")
    assert nvml.nvmlDeviceGetMemoryInfo(gpu, (c.c_uint64 * 3)()) == LOST
    input("lost\n")
    print(memory(gpu)[0] // MIB)


def readings():
    """Against `vendor.c`."""
    first, second = gpus()
    assert text(nvml.nvmlSystemGetDriverVersion) == b"123.45"
    assert [get(nvml.nvmlDeviceGetClockInfo, c.c_uint, gpu, 2).value for gpu in (first, second)] == [102, 202]
    assert nvml.nvmlDeviceGetClockInfo(first, 9, c.byref(c.c_uint())) == INVALID
    assert text(nvml.nvmlDeviceGetSerial, second) == b"serial-2"
    assert nvml.nvmlDeviceGetSerial(second, c.create_string_buffer(8), 8) == TOO_SMALL
    assert get(nvml.nvmlDeviceGetHandleBySerial, c.c_void_p, b"serial-2").value == second.value
    assert get(nvml.nvmlDeviceGetP2PStatus, c.c_uint, second, first, 3).value == 213
    heat = (c.c_uint * 4)(1 << 24 | 12, 5, 0, 77)
    assert (nvml.nvmlDeviceGetTemperatureV(first, heat), heat[1:]) == (0, [5, 45, 77])
    assert nvml.nvmlDeviceGetTemperatureV(first, (c.c_uint * 4)(1 << 24 | 1 << 20)) == VERSION
    count, clocks = c.c_uint(1), (c.c_uint * 4)()
    assert (nvml.nvmlDeviceGetSupportedMemoryClocks(first, c.byref(count), clocks), count.value) == (TOO_SMALL, 3)
    assert (nvml.nvmlDeviceGetSupportedMemoryClocks(first, c.byref(count), clocks), clocks[:]) == (0, [7, 8, 9, 0])
    fields = (c.c_uint * 10 * 2)((91, 4), (82, 6))
    assert (nvml.nvmlDeviceGetFieldValues(first, 2, fields), fields[0][8], fields[1][8]) == (0, 914, 826)
    assert nvml.nvmlDeviceSetPowerManagementLimit(first, 1) == REFUSED
    assert nvml.nvmlDeviceGetPowerUsage(first, c.byref(count)) == UNSUPPORTED
    # The vendor's library crashes here, and the server goes on.
    assert nvml.nvmlDeviceGetFanSpeed(first, c.byref(count)) == LOST
    assert get(nvml.nvmlDeviceGetClockInfo, c.c_uint, second, 0).value == 200


globals()[sys.argv[1]](*sys.argv[2:])
