#!/usr/bin/env python3
"""Serves several random models with llama.cpp through Outboard, and compares their tokens with a direct run's.

It needs `llama-server` with its CUDA back end, and the Python package gguf. It downloads nothing.
"""

import argparse
import contextlib
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import quantiles

import gguf
import numpy

START_SECONDS = 300
HEAD_WIDTH = 64
SPECIAL = [("<unk>", gguf.TokenType.UNKNOWN), ("<s>", gguf.TokenType.CONTROL), ("</s>", gguf.TokenType.CONTROL)]
BYTES = [(f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)]
WORDS = [(f"▁w{number}", gguf.TokenType.NORMAL) for number in range(125)]
FIRST_WORD = len(SPECIAL) + len(BYTES)


def write_model(path, seed, width, layers):
    """Writes a Llama with random weights of 8 bits, which answers only with whole words."""
    random = numpy.random.default_rng(seed)
    model = gguf.GGUFWriter(path, "llama")
    model.add_context_length(1024)
    model.add_embedding_length(width)
    model.add_feed_forward_length(2 * width)
    model.add_block_count(layers)
    model.add_head_count(width // HEAD_WIDTH)
    model.add_layer_norm_rms_eps(1e-5)
    texts, kinds = zip(*SPECIAL, *BYTES, *WORDS, strict=True)
    model.add_tokenizer_model("llama")
    model.add_token_list(texts)
    model.add_token_types(kinds)
    model.add_token_scores([0.0] * len(texts))

    def add_matrix(name, rows, columns, zero_rows=0):
        weights = random.standard_normal((rows, columns), numpy.float32) / numpy.float32(columns**0.5)
        weights[:zero_rows] = 0
        kind = gguf.GGMLQuantizationType.Q8_0
        model.add_tensor(f"{name}.weight", gguf.quants.quantize(weights, kind), raw_dtype=kind)

    add_matrix("token_embd", len(texts), width)
    add_matrix("output", len(texts), width, zero_rows=FIRST_WORD)
    norms = ["output_norm"]
    for block in (f"blk.{layer}" for layer in range(layers)):
        for part in "attn_q", "attn_k", "attn_v", "attn_output":
            add_matrix(f"{block}.{part}", width, width)
        add_matrix(f"{block}.ffn_gate", 2 * width, width)
        add_matrix(f"{block}.ffn_up", 2 * width, width)
        add_matrix(f"{block}.ffn_down", width, 2 * width)
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
    for name in norms:
        model.add_tensor(f"{name}.weight", numpy.ones(width, numpy.float32))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


@contextlib.contextmanager
def serving(command, model):
    """Starts a server of one model, and gives its URL once it has loaded that."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--model", model, "--port", str(port), "--parallel", "1", "--no-warmup", "--flash-attn", "off"]
    options += ["--n-gpu-layers", "999"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*command, *options], stdout=log, stderr=log) as server:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
            while not is_ready(url) and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            log.seek(0)
            said = log.read()
            # Without a GPU, llama.cpp goes on with the CPU.
            if not is_ready(url) or "CUDA0 model buffer" not in said:
                sys.exit(f"{said}\nthe server did not start on the GPU")
            yield url
        finally:
            server.terminate()


def is_ready(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def complete(url, round_number, count):
    """Gives the most likely tokens after a round's prompt, and how many came each second."""
    prompt = [1, FIRST_WORD + round_number, FIRST_WORD + 7]
    asked = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    with urllib.request.urlopen(f"{url}/completion", json.dumps(asked).encode(), timeout=START_SECONDS) as response:
        answer = json.load(response)
    assert len(answer["tokens"]) == count, answer
    return answer["tokens"], answer["timings"]["predicted_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--through", required=True, metavar="COMMAND", help="goes before each tested server")
    parser.add_argument("--between", default="true", metavar="SCRIPT", help="runs between two rounds, as to park")
    parser.add_argument("--program", default="llama-server")
    parser.add_argument("--direct", default="", metavar="COMMAND", help="goes before each server of the direct run")
    for name, default in {"models": 3, "rounds": 3, "tokens": 256, "width": 2048, "layers": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    commands = [[*shlex.split(prefix), options.program] for prefix in (options.direct, options.through)]
    failures, ratios = 0, []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pairs = []
        for seed in range(options.models):
            write_model(model := folder / f"{seed}.gguf", seed, options.width, options.layers)
            pairs.append([stack.enter_context(serving(command, model)) for command in commands])
        for number in range(options.rounds):
            if number:
                subprocess.run(options.between, shell=True, check=True)
            for seed, pair in enumerate(pairs):
                (expected, direct_rate), (tokens, rate) = (complete(url, number, options.tokens) for url in pair)
                failures += tokens != expected
                ratios.append(rate / direct_rate)
                verdict = f"{len(set(tokens))} different tokens" if tokens == expected else f"{tokens}, not {expected}"
                print(f"round {number}, model {seed}: {verdict}, at {rate / direct_rate:.2f} of the direct rate")
    if len(ratios) > 1:
        print("quartiles of the rate over the direct one:", *(f"{ratio:.3f}" for ratio in quantiles(ratios)))
    print(f"{options.rounds * options.models - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
