#!/usr/bin/env python3
"""Prints the tables of docs/performance.md from speed.py's samples, and draws the README's chart."""

import argparse
import json
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
DELAYS_MS = {"loopback": 0, "1 ms": 1, "10 ms": 10}
PATHS = ["same host", *DELAYS_MS]
WORKLOADS = {
    "small-ops": "ops/s",
    "resnet50-train": "images/s",
    "gpt2-train": "tokens/s",
    "gpt2-generate": "tokens/s",
    "first-result": "s",
}
COSTS = {
    "first-kernel": "ms",
    "launch-call": "µs",
    "launch-sustained": "µs",
    "launch-and-sync": "µs",
    "plain-round-trip": "µs",
    "malloc-free": "µs",
}
RATES = ["upload-pinned", "download-pinned", "upload-pageable", "download-pageable", "plain-tcp"]
COLOURS = ["#1b6ca8", "#4c9fd6", "#e8a33d", "#c8553d"]

Samples = dict[str, dict[str, list[float]]]


def speed(samples: Samples, name: str, value: float) -> float:
    """A sample as a multiple of the local GPU's median speed."""
    local = median(samples[name]["local"])
    return local / value if WORKLOADS[name] == "s" else value / local


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def tables(samples: Samples) -> str:
    def spread(values: list[float]) -> str:
        return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})" if values else ""

    def ratio(name: str, path: str) -> str:
        ratios = [speed(samples, name, value) for value in samples[name].get(path, [])]
        return f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""

    workloads = [
        [name, f"{spread(samples[name]['local'])} {unit}", *(ratio(name, path) for path in PATHS)]
        for name, unit in WORKLOADS.items()
        if name in samples
    ]
    paths = ["local", "same host", "loopback", "10 ms"]
    operations = [
        [f"{name}, {unit}", *(spread(samples[name].get(path, [])) for path in paths)]
        for name, unit in (COSTS | dict.fromkeys(RATES, "GB/s")).items()
        if name in samples
    ]
    growth = [[name, spread(samples[name]["same host"])] for name in samples if name.startswith("tenfold-")]
    heads = [["Workload", "local", *PATHS], ["Operation", *paths], ["Call", "same host"]]
    return "\n\n".join(map(table, heads, [workloads, operations, growth]))


def chart(samples: Samples, gpu: str) -> str:
    left, unit, bar, top = 130, 230, 15, 62
    group, shapes = bar * len(PATHS) + 14, []

    def text(x: float, y: float, words: str, anchor: str = "start") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>')

    text(10, 20, f"Speed through Outboard, as a multiple of the local GPU's ({gpu})")
    widest = 1.0
    for column, (path, colour) in enumerate(zip(PATHS, COLOURS, strict=True)):
        shapes.append(f'<rect x="{left + 110 * column}" y="33" width="11" height="11" fill="{colour}"/>')
        text(left + 110 * column + 16, 43, path)
        for row, name in enumerate(WORKLOADS):
            ratio, y = speed(samples, name, median(samples[name][path])), top + row * group + column * bar
            shapes.append(f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="{bar - 2}" fill="{colour}"/>')
            text(left + max(ratio, 1) * unit + 5, y + 11, f"{ratio:.2f}")
            widest = max(widest, ratio)
    for row, name in enumerate(WORKLOADS):
        text(left - 8, top + row * group + 2 * bar + 3, name, "end")
    width, bottom = max(640, round(left + widest * unit + 50)), top + group * len(WORKLOADS)
    shapes.append(f'<path d="M{left + unit} {top - 6}V{bottom - 8}" stroke="#222" stroke-dasharray="4 3"/>')
    text(left + unit, bottom + 6, "local GPU", "middle")
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 16}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="12"><rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="?", type=Path, default=HERE / "speed.json")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/speed.svg")
    options = parser.parse_args()
    run = json.loads(options.samples.read_text())
    print(tables(run["samples"]))
    options.chart.write_text(chart(run["samples"], run["gpu"].split(",")[0]))


if __name__ == "__main__":
    main()
