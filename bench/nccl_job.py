"""One of two ranks of NCCL. It trains with DDP, checks collectives, and times an all-reduce. Rank 0 prints JSON."""

import json
import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 12
LARGE_BYTES = 256 << 20
REDUCTIONS = 5
# Where Linux's `tcp_info` has the bytes that were sent and acknowledged, and those that were received.
TCP_BYTE_COUNTS = struct.Struct("120xQQ")


def bytes_over_tcp() -> int:
    """All that this process's open TCP connections have carried."""
    total = 0
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError), socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
            total += sum(TCP_BYTE_COUNTS.unpack(copy.getsockopt(socket.SOL_TCP, socket.TCP_INFO, TCP_BYTE_COUNTS.size)))
    return total


def check_collectives(rank: int) -> None:
    """The sizes take each of NCCL's protocols. Sends and receives have buffers of their own."""
    for count in (1, 1000, 100_000, 5_000_000):
        parts = [torch.arange(count, device="cuda") * (3 + owner) + owner for owner in range(2)]
        summed, broadcast, gathered = parts[rank].clone(), parts[rank].clone(), torch.empty_like(torch.cat(parts))
        received = torch.empty_like(summed)
        dist.all_reduce(summed)
        dist.broadcast(broadcast, 1)
        dist.all_gather_into_tensor(gathered, parts[rank])
        exchange = [dist.P2POp(dist.isend, parts[rank], 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for request in dist.batch_isend_irecv(exchange):
            request.wait()
        expected = [parts[0] + parts[1], parts[1], torch.cat(parts), parts[1 - rank]]
        assert all(map(torch.equal, [summed, broadcast, gathered, received], expected)), f"wrong data in {count} values"


def train(rank: int) -> list[float]:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.LayerNorm(4096), torch.nn.Linear(4096, 1024)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda(), bucket_cap_mb=4)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + rank)
    losses = []
    for _ in range(STEPS):
        batch = torch.randn(64, 1024).cuda()
        loss = torch.nn.functional.mse_loss(model(batch), batch.flip(1))
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        optimizer.step()
        losses.append(loss.item())
    return losses


def time_large_reductions() -> tuple[list[float], float]:
    """Gives the GB/s of each, and the part of their bytes that this process has sent or received."""
    values = torch.arange(LARGE_BYTES // 4, dtype=torch.int32, device="cuda")
    dist.all_reduce(values)
    torch.cuda.synchronize()
    rates, bytes_before = [], bytes_over_tcp()
    for _ in range(REDUCTIONS):
        start = time.perf_counter()
        dist.all_reduce(values)
        torch.cuda.synchronize()
        rates.append(LARGE_BYTES / (time.perf_counter() - start) / 1e9)
    part = (bytes_over_tcp() - bytes_before) / (REDUCTIONS * LARGE_BYTES)
    assert torch.equal(values, torch.arange(len(values), dtype=torch.int32, device="cuda") << (REDUCTIONS + 1))
    return rates, part


def main() -> None:
    rank = int(os.environ["RANK"])
    if os.environ.get("NCCL_NET") == "Socket":
        # NCCL lets two ranks have one card only if it takes them to be on two machines.
        os.environ["NCCL_HOSTID"] = str(rank)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    # Training comes first, so that it loads its kernels while NCCL's are running.
    losses = train(rank)
    check_collectives(rank)
    rates, part = time_large_reductions()
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps({"losses": losses, "rates": rates, "part_through_client": part}))


if __name__ == "__main__":
    main()
