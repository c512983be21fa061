"""End-to-end PyTorch speed. Usage: workloads.py [NAME...]; prints "name value unit result" lines.

`result` is taken after a fixed number of seeded steps, so it must agree with a local GPU's.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

SECONDS = 3


def measure(name: str, unit: str, per_step: int, step: Callable[[], object]) -> None:
    start = time.perf_counter()
    result = [step() for _ in range(2)][-1]
    torch.cuda.synchronize()
    print(f"{name}-warm-up {time.perf_counter() - start:.2f} s -", flush=True)
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        step()
        steps += 1
    torch.cuda.synchronize()
    print(f"{name} {steps * per_step / (time.perf_counter() - start):.1f} {unit} {result}", flush=True)


def first_result() -> None:
    start = time.perf_counter()
    x = torch.ones(256, 256, device="cuda")
    result = (x @ x).sum().item()
    print(f"first-result {time.perf_counter() - start:.2f} s {result}", flush=True)


def resnet50_train() -> None:
    """Uploads a pinned batch on every step and reads the loss on every tenth."""
    import torchvision

    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    batches = [torch.randint(256, (64, 224, 224, 3), dtype=torch.uint8).pin_memory() for _ in range(10)]
    labels = torch.randint(1000, (64,)).pin_memory()

    def ten_steps() -> object:
        for batch in batches:
            x = batch.cuda(non_blocking=True).permute(0, 3, 1, 2) / 255
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(x), labels.cuda(non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return f"{loss.item():.1f}"

    measure("resnet50-train", "images/s", 640, ten_steps)


def gpt2() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda()


def gpt2_training() -> tuple[Callable[[], object], int]:
    """Gives a step, and its number of tokens. As in most training loops, it has a blocking upload and a loss read."""
    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(50257, (16, 1024))

    def step() -> object:
        x = tokens.cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x, labels=x).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return f"{loss.item():.1f}"

    return step, tokens.numel()


def gpt2_train() -> None:
    step, token_count = gpt2_training()
    measure("gpt2-train", "tokens/s", token_count, step)


def gpt2_generate() -> None:
    """Hundreds of small kernels and a few host reads for each token."""
    model = gpt2().eval()
    prompt = torch.randint(50257, (1, 32)).cuda()

    def step() -> object:
        return model.generate(prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False).sum().item()

    measure("gpt2-generate", "tokens/s", 32, step)


def small_ops() -> None:
    x = torch.zeros(1024, device="cuda")

    def step() -> object:
        for _ in range(10_000):
            x.add_(1)
        return x[0].item()

    measure("small-ops", "ops/s", 10_000, step)


def pinned_loader() -> None:
    """A small network, so that the loader's pinned batches of 19 MB set the pace."""
    images = torch.randn(256, 3, 224, 224)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images), 32, pin_memory=True)
    model = torch.nn.Conv2d(3, 8, 8, stride=8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> object:
        for (batch,) in loader:
            optimizer.zero_grad()
            loss = model(batch.cuda(non_blocking=True)).square().mean()
            loss.backward()
            optimizer.step()
        return round(loss.item(), 3)

    measure("pinned-loader", "images/s", len(images), step)


if __name__ == "__main__":
    known = [first_result, small_ops, resnet50_train, gpt2_train, gpt2_generate, pinned_loader]
    by_name = {f.__name__.replace("_", "-"): f for f in known}
    for name in sys.argv[1:] or by_name:
        torch.manual_seed(0)
        by_name[name]()
