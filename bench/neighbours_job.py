"""Programs that share a GPU. Each says "ready", and then works for some seconds after each line of its input."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torchvision


def serve(seconds: float, pause_seconds: float = 0.007) -> None:
    """Answers one image at a time with ResNet-50, as a CUDA graph."""
    model = torchvision.models.resnet50().cuda().half().eval()
    image = torch.ones(1, 3, 224, 224).cuda().half()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(image)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            model(image)
    print("ready", flush=True)
    for _ in sys.stdin:
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            graph.replay()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            if pause_seconds:
                time.sleep(pause_seconds)
        print(
            json.dumps({"p99_ms": 1e3 * sorted(times)[len(times) * 99 // 100], "rate": len(times) / seconds}),
            flush=True,
        )


def train(seconds: float) -> None:
    """Keeps the GPU full of matrix products, with a wait after every 200."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    (matrix @ matrix).sum().item()
    print("ready", flush=True)
    for _ in sys.stdin:
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            for _product in range(200):
                torch.matmul(matrix, matrix)
            torch.cuda.synchronize()
            steps += 1
        print(json.dumps({"rate": steps / (time.perf_counter() - start)}), flush=True)


if __name__ == "__main__":
    jobs: dict[str, Callable[[float], None]] = {
        "serve": serve,
        "saturate": partial(serve, pause_seconds=0),
        "train": train,
    }
    jobs[sys.argv[1]](float(sys.argv[2]))
