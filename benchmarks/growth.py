"""Time and memory at ten times the items, and at ten times the batch. Run as a script, it prints them as JSON."""

import gc
import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from contender import megabytes
from forked_loops import Made, records
from torch.utils.data import DataLoader

from fastai_mpfix import enable_mpfix

BATCHES = 30


def image(index: int) -> torch.Tensor:
    return torch.full((3, 224, 224), float(index))


def more_items(scale: float) -> DataLoader:
    return DataLoader(records(int(50_000 * scale)), 100, num_workers=2)


def larger_batches(scale: float) -> DataLoader:
    size = max(int(8 * scale), 1)
    return DataLoader(Made(BATCHES * size, image if scale >= 1 else abs), size, num_workers=2)


def seconds_and_megabytes(loader: DataLoader) -> tuple[float, float]:
    "The median of five later epochs, and the memory of all processes late in the first."
    late = int(0.8 * len(loader))
    (memory,) = [megabytes() for place, _ in enumerate(loader) if place == late]
    times = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in loader:
            pass
        times.append(time.perf_counter() - began)
    return median(times), memory


def growth(make: Callable[[float], DataLoader]) -> dict[str, float]:
    "Memory counts from that of a loader with next to nothing in it."
    results = []
    for scale in (0.02, 1, 10):
        gc.collect()
        time.sleep(1.5)  # The last loader's kept workers end meanwhile.
        results.append(seconds_and_megabytes(make(scale)))
    (_, empty), (short, small), (long, large) = results
    return {"time": long / short, "memory": (large - empty) / (small - empty)}


if __name__ == "__main__":
    kinds = {"items": more_items, "batch's size": larger_batches}
    if len(sys.argv) == 3:
        multiprocessing.set_start_method(sys.argv[2])
        enable_mpfix(reuse_workers=True)
        print(json.dumps(growth(kinds[sys.argv[1]])))
    else:  # Each has a process of its own, since Python does not give all freed memory back.
        ratios = {}
        for kind in kinds:
            for name, method in (("fork", "fork"), ("kept workers", "forkserver")):
                output = subprocess.check_output([sys.executable, "-W", "ignore", __file__, kind, method])
                ratios[f"Ten times the {kind}, {name}"] = json.loads(output)
        print(json.dumps(ratios))
