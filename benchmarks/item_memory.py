"""The memory that a million items take with 4 workers. Run as a script, it prints the megabytes of one epoch."""

import importlib
import multiprocessing
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
from torch.utils.data import DataLoader

KINDS = ["paths", "records", "DataBlock"]
CONFIGURATIONS = ["stock fork", "stock spawn", "shared_list fork", "shared_list spawn"]
MANY, FEW, BATCHES = 1_000_000, 10_000, 100


def path(index: int) -> Path:
    return Path("images", "train", f"species_{index % 500}", f"photo_{index:07}.jpg")


def record(index: int) -> dict[str, object]:
    return {"image": f"photo_{index:07}.jpg", "species": index % 500, "points": [[index / 2, index / 3, 1.0]]}


def characters(item: object) -> int:
    return len(f"{item}")


def count_characters(items: list[object]) -> int:
    return sum(map(characters, items))


def batches(kind: str, items: list[object], workers: int) -> Iterable[object]:
    size = len(items) // BATCHES
    if kind != "DataBlock":
        return DataLoader(items, size, shuffle=True, num_workers=workers, collate_fn=count_characters)
    fastai = importlib.import_module("fastai.data.all")
    block = fastai.DataBlock(get_x=characters, get_y=characters, splitter=fastai.RandomSplitter(0.01, seed=0))
    return block.dataloaders(items, bs=size, num_workers=workers).train


def main(kind: str, configuration: str, count: str) -> None:
    "The proportional set size of all processes, late in the epoch."
    who, _, method = configuration.partition(" ")
    hold = importlib.import_module("fastai_mpfix").shared_list if who == "shared_list" else list
    multiprocessing.set_start_method(method or "fork", force=True)
    items = hold(map(record if kind == "records" else path, range(int(count))))
    for place, _ in enumerate(batches(kind, items, 4 if method else 0)):
        if place == 0.9 * BATCHES:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            print(sum(each.memory_full_info().pss for each in family) / 1e6)


def growth(kind: str, configuration: str) -> float:
    "The megabytes with many items, less those with few."
    command = [sys.executable, "-W", "ignore", __file__, kind, configuration]
    with_many, with_few = (float(subprocess.check_output([*command, str(count)])) for count in (MANY, FEW))
    return with_many - with_few


def measure() -> dict[str, dict[str, list[float]]]:
    return {kind: {name: [growth(kind, name)] for name in ["num_workers=0", *CONFIGURATIONS]} for kind in KINDS}


if __name__ == "__main__":
    main(*sys.argv[1:])
