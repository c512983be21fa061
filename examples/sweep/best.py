"""Ranks the results of a sweep, from `outboard jobs show --json` on standard input.

outboard build train.cu
outboard map -- ./train {1} {2} ::: 0.01 0.1 1 ::: 0 0.5
outboard jobs show --json | python3 best.py
"""

import json
import sys


def main() -> None:
    tasks = [task for task in json.load(sys.stdin)["tasks"] if task["state"] == "succeeded"]
    if not tasks:
        sys.exit("no task has succeeded")
    results = [(json.loads(task["stdout"]), task["gpu"]) for task in tasks]
    print("rate     momentum loss     accuracy GPU")
    for result, gpu in sorted(results, key=lambda pair: pair[0]["loss"]):
        scores = "".join(f"{result[name]:<9}" for name in ("rate", "momentum", "loss", "accuracy"))
        print(f"{scores}{gpu['server']}#{gpu['index']}")


if __name__ == "__main__":
    main()
