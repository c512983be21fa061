#!/usr/bin/env python3
"""Generates with vLLM through Outboard, and compares its tokens with a direct run's.

It needs vLLM and transformers, and downloads nothing. The model has random weights, and attends with Triton's kernels.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

RUN_SECONDS = 300
VOCABULARY = 2048
TOKENS = 48
PROMPTS = [[1, *range(10 * number, 13 * number)] for number in range(1, 5)]


def write_model(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **shape)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def generate(folder):
    """Prints the tokens of each prompt, before and after the engine has slept. Decoding uses CUDA graphs."""
    # FlashInfer is a large package of its own.
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder,
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=4,
        gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=256 << 20,
        enable_sleep_mode=True,
        enable_prefix_caching=False,
        attention_config={"backend": "TRITON_ATTN"},
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]},
    )
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, detokenize=False)

    # The engine batches whatever has come, and the batch decides how sums are rounded. So prompts go one by one.
    def complete():
        return [list(engine.generate({"prompt_token_ids": it}, greedy)[0].outputs[0].token_ids) for it in PROMPTS]

    awake = complete()
    engine.sleep()
    engine.wake_up()
    print(f"\ntokens: {json.dumps([awake, complete()])}", flush=True)


def run(prefix, folder):
    # With -P, this folder's modules do not hide those of vLLM's that have the same names.
    command = [*shlex.split(prefix), sys.executable, "-P", __file__, "--generate", folder]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=RUN_SECONDS)
    lines = ended.stdout.splitlines()
    if ended.returncode or any(line.startswith("outboard: ") for line in lines):
        sys.exit(f"{ended.stdout}\n{shlex.join(command)} has failed, or Outboard has refused a call")
    return next(json.loads(line.removeprefix("tokens: ")) for line in lines if line.startswith("tokens: "))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--through", action="append", default=[], metavar="COMMAND", help="goes before a tested run")
    parser.add_argument("--direct", default="", metavar="COMMAND", help="goes before the direct run")
    parser.add_argument("--generate", metavar="FOLDER", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.generate:
        return generate(options.generate)
    if not options.through:
        parser.error("name at least one command with --through")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        write_model(folder)
        expected, *found = threads.map(lambda prefix: run(prefix, folder), [options.direct, *options.through])
    different = len({token for prompt in expected[0] for token in prompt})
    print(f"the direct run has {different} different tokens")
    assert different > len(PROMPTS), "so few tokens show nothing"
    for number, tokens in enumerate(found, 1):
        print(f"run {number}:", "the same tokens" if tokens == expected else f"{tokens}, not {expected}")
    return int(any(tokens != expected for tokens in found))


if __name__ == "__main__":
    sys.exit(main())
