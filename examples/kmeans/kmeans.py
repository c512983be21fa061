"""Clusters points on all the pool's GPUs, and checks the result against the CPU's.

outboard build kmeans.cu --shared
outboard run --gpus all -- python3 kmeans.py
"""

import argparse
import ctypes
import math
import random
import sys
from pathlib import Path

Points = list[list[float]]


def on_gpus(points: Points, centres: Points, rounds: int) -> tuple[Points, list[int], int]:
    """The centres after `rounds` rounds, each point's centre, and how many GPUs took part."""
    path = Path(__file__).resolve().with_name("libkmeans.so")
    if not path.exists():
        sys.exit(f"{path} is missing; make it with `outboard build kmeans.cu --shared`")
    kmeans = ctypes.CDLL(str(path)).kmeans
    kmeans.restype = ctypes.c_char_p
    dims = len(points[0])
    row = ctypes.c_double * dims
    c_points, c_centres = ((row * len(rows))(*(row(*values) for values in rows)) for rows in (points, centres))
    labels, gpus = (ctypes.c_int * len(points))(), ctypes.c_int()
    count = ctypes.c_int64(len(points))
    if error := kmeans(c_points, count, dims, c_centres, len(centres), rounds, labels, ctypes.byref(gpus)):
        sys.exit(f"k-means failed: {error.decode()}")
    return [list(centre) for centre in c_centres], list(labels), gpus.value


def on_cpu(points: Points, centres: Points, rounds: int) -> tuple[Points, list[int]]:
    centres, labels = list(centres), []
    for _ in range(rounds):
        distances = ([math.dist(point, centre) for centre in centres] for point in points)
        labels = [row.index(min(row)) for row in distances]
        for index in set(labels):
            members = [point for point, label in zip(points, labels, strict=True) if label == index]
            centres[index] = [math.fsum(column) / len(members) for column in zip(*members, strict=True)]
    return centres, labels


def main() -> None:
    parser = argparse.ArgumentParser(description="k-means on every GPU, checked against the CPU")
    for name, default in ("points", 10_001), ("dims", 4), ("clusters", 6), ("rounds", 8):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if min(vars(args).values()) < 1 or args.clusters > args.points:
        parser.error("all numbers must be positive, with no more clusters than points")

    rng = random.Random(1)
    blobs = [[rng.uniform(-5, 5) for _ in range(args.dims)] for _ in range(args.clusters)]
    points = [[rng.gauss(mean, 1.5) for mean in rng.choice(blobs)] for _ in range(args.points)]
    start = points[: args.clusters]

    centres, labels, gpus = on_gpus(points, start, args.rounds)
    expected_centres, expected_labels = on_cpu(points, start, args.rounds)
    print(f"{args.points} points, {args.clusters} clusters, GPUs: {gpus}")
    for index, centre in enumerate(centres):
        print(f"{labels.count(index):8} points around", " ".join(f"{value:7.3f}" for value in centre))
    close = all(math.dist(*pair) < 1e-9 for pair in zip(centres, expected_centres, strict=True))
    if labels != expected_labels or not close:
        sys.exit("The result differs from the CPU's")
    print("The result matches the CPU's")


if __name__ == "__main__":
    main()
