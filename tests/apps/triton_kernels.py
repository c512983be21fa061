"""Triton's kernels. They have a file of their own because Triton must be imported before they are defined."""

import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 128 << n}, num_warps=2 << n) for n in range(3)], key=["count"])
@triton.jit
def scaled_sine(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, 3 * tl.sin(tl.load(source + index, index < count)), index < count)


@triton.jit
def product(a, b, c, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`a` and `b` are descriptors made on the host. The descriptor of `c` is made on the device."""
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, SIZE, BLOCK):
        total = tl.dot(a.load([row, k]), b.load([k, column]), total)
    tl.make_tensor_descriptor(c, [SIZE, SIZE], [SIZE, 1], [BLOCK, BLOCK]).store([row, column], total)
