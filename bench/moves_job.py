"""A PyTorch job for moves.py. It says "ready", then answers each line with its longest pause since the last one."""

import select
import sys
import time
from collections.abc import Callable

import torch

WIDTH = 8192
LAYER_BYTES = 2 * WIDTH * WIDTH


def make_step(kind: str, size_gib: float) -> Callable[[], float]:
    """One step of the job, which ends by reading a result."""
    torch.manual_seed(0)
    # Training has a gradient and a momentum for each weight.
    layer_count = round(size_gib * 2**30 / LAYER_BYTES / (3 if kind == "train" else 1))
    with torch.device("cuda"):
        parts = ([torch.nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16), torch.nn.Tanh()] for _ in range(layer_count))
        model = torch.nn.Sequential(*(part for pair in parts for part in pair))
        inputs = torch.randn(16, WIDTH, dtype=torch.bfloat16)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def train() -> float:
        optimiser.zero_grad(set_to_none=False)
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimiser.step()
        return float(loss.item())

    def generate() -> float:
        with torch.no_grad():
            return float(model(inputs).float().sum().item())

    return train if kind == "train" else generate


def churn() -> None:
    """Takes as many steps as each line says, and prints the count of all. Each step makes and destroys an event."""
    count = torch.zeros((), dtype=torch.int64, device="cuda")
    print("ready", flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            count.add_(1)
            torch.cuda.Event().record()
        print(count.item(), flush=True)


def main() -> None:
    kind, size_gib = sys.argv[1], float(sys.argv[2])
    if kind == "churn":
        churn()
        return
    step = make_step(kind, size_gib)
    first = step()
    print("ready", flush=True)
    longest_s = 0.0
    while True:
        has_question = bool(select.select([sys.stdin], [], [], None if kind == "rest" else 0)[0])
        start = time.perf_counter()
        result = step()
        longest_s = max(longest_s, time.perf_counter() - start)
        if result != result or (kind != "train" and result != first):
            sys.exit(f"the result was {first}, and is now {result}")
        if has_question:
            if not sys.stdin.readline():
                return
            print(longest_s, flush=True)
            longest_s = 0.0


if __name__ == "__main__":
    main()
