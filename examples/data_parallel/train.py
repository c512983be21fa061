"""Data-parallel training with PyTorch: one rank on each GPU of the pool, and gradients exchanged through gloo.

outboard each --fail-fast -- python3 train.py

Nothing here is about Outboard: the same file runs under torchrun. Afterwards each rank trains a copy of the model alone
on the CPU, on whole batches, and checks that it ends with the same weights.
"""

import argparse
import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> list[float]:
    """Takes one step for each batch, and returns the losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for batch, target in zip(inputs, targets, strict=True):
        loss = nn.functional.mse_loss(model(batch), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return list(torch.stack(losses).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description="data-parallel training, checked against one process on the CPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if args.device == "cuda" else torch.device("cpu")

    torch.manual_seed(1)
    inputs = torch.randn(40, 32 * world, 16)
    targets = torch.tanh(inputs @ torch.randn(16, 1) / 4)
    alone = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    model = DistributedDataParallel(copy.deepcopy(alone).to(device))

    losses = train(model, inputs[:, rank::world].to(device), targets[:, rank::world].to(device))
    where = torch.cuda.get_device_name(device) if args.device == "cuda" else "the CPU"
    print(f"rank {rank} of {world} on {where}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")

    train(alone, inputs, targets)
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    same = all(torch.allclose(ours.cpu(), theirs, atol=1e-4) for ours, theirs in pairs)
    dist.barrier()
    dist.destroy_process_group()
    if not same:
        sys.exit("The weights differ from those of one process on the CPU")
    print("The weights match those of one process on the CPU")


if __name__ == "__main__":
    main()
