"""What the package costs. Run as a script, it prints each measure's samples as JSON."""

import contextlib
import io
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import item_memory
import numpy as np
import torch
import workloads
from contender import epoch_seconds, family, megabytes
from fastai.vision.all import Learner, TensorImage

from fastai_mpfix import PickleCheckCallback, check_pickle, disable_mpfix, enable_mpfix, shared_list
from fastai_mpfix.loaders.views.tracking import Tracker
from fastai_mpfix.workers.watching.progress import Progress

IMPORT = """
from time import perf_counter as now
began = now(); import fastai.basics
middle = now(); from fastai_mpfix import *
print((now() - began) / (middle - began))
"""
OPERATIONS = ["x + x", "x[0]", "x.sum()", "x.size()", "x.shape", "x.view(-1)", "x.clone()", "torch.stack([x, x])"]


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def import_ratios() -> list[float]:
    return [float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", IMPORT])) for _ in range(5)]


def patched_ratios(statement: str, x: torch.Tensor) -> list[float]:
    "The time of `statement` with the patches over its time without, in turns."
    timer, ratios = timeit.Timer(statement, globals={"x": x, "torch": torch, "TensorImage": TensorImage}), []
    number = max(int(0.003 / timer.timeit(100) * 100), 1)
    for _ in range(21):
        disable_mpfix()
        stock = min(timer.repeat(5, number))
        enable_mpfix(reuse_workers=True)
        ratios.append(min(timer.repeat(5, number)) / stock)
    return ratios


def tensor_operations() -> dict[str, list[float]]:
    plain, image = torch.ones(4, 4), TensorImage(torch.ones(4, 4))
    ratios = {
        f"{statement} on a {type(x).__name__}": patched_ratios(statement, x)
        for x in (plain, image)
        for statement in OPERATIONS
    }
    return ratios | {"TensorImage(x, fps=25)": patched_ratios("TensorImage(x, fps=25)", plain)}


def drift(folder: Path) -> dict[str, list[float]]:
    "What the family of processes holds after 200 more epochs, over what it held after 10."
    passes = [dl.__iter__ for dl in workloads.arrays(folder, 2).loaders]

    def held_after(epochs: int) -> tuple[float, ...]:
        for _ in range(epochs):
            epoch_seconds(passes)
        return megabytes(), sum(each.num_fds() for each in family()), len(family())

    names = "memory", "descriptors", "processes"
    return {name: [late / early] for name, early, late in zip(names, held_after(10), held_after(200))}


def callback_seconds(folder: Path) -> dict[str, list[float]]:
    "A Learner's first check loads its export in a new interpreter. Later ones do so only if it has a new class."
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    learn = Learner(workloads.digits(folder, 2), model, cbs=PickleCheckCallback())
    epoch_seconds([dl.__iter__ for dl in learn.dls.loaders])
    first, *later = [seconds(learn.pickle_check.before_fit) for _ in range(6)]
    return {"its first fit": [first], "a later fit": later}


def same_batches_ratios(folder: Path, workers: int, rounds: int = 16) -> list[float]:
    "An epoch of the digits with `same_batches` over one without, in turns and in either order."
    passes, ratios = [dl.__iter__ for dl in workloads.digits(folder, workers).loaders], []
    epoch_seconds(passes)
    for turn in range(rounds):
        times = {}
        for is_on in (True, False) if turn % 2 else (False, True):
            enable_mpfix(reuse_workers=True, same_batches=is_on)
            times[is_on] = epoch_seconds(passes)
        ratios.append(times[True] / times[False])
    enable_mpfix(reuse_workers=True)
    return ratios


def tracking_ratios(folder: Path) -> list[float]:
    "Loading the digits' items with the notes that name a failed one, over loading them without."
    dl, tracker = workloads.digits(folder, 0).train, Tracker(Progress.new(), on_skip=print, warn=print)
    ratios = []
    for _ in range(15):  # The notes are timed around an empty item, since they are far below the noise of a real one.
        tracker.begin_batch(0)
        loading = seconds(lambda: [dl.do_item(i) for i in range(dl.n)])
        noting = seconds(lambda: [tracker.fastai_item(abs, i) for i in range(dl.n)])
        ratios.append(1 + noting / loading)
    return ratios


def search_ratios() -> list[float]:
    "Finding one lock among a million rows, over one dump of the rows without it."
    rows, ratios = [{"id": i, "name": f"{i}.png"} for i in range(1_000_000)], []
    for _ in range(5):
        dump = seconds(lambda: pickle.dumps(rows))
        rows[765_432]["guard"] = threading.Lock()
        ratios.append(seconds(lambda: check_pickle(rows, "pickle")) / dump)
        del rows[765_432]["guard"]
    return ratios


class Packed:
    "The usual remedy for copies, written by hand: all pickles in one array, and their offsets in another."

    def __init__(self, items: list[object]) -> None:
        pickles = [pickle.dumps(item, pickle.HIGHEST_PROTOCOL) for item in items]
        self.offsets = np.cumsum([0] + [len(each) for each in pickles])
        self.memory = np.frombuffer(b"".join(pickles), np.uint8)

    def __getitem__(self, index: int) -> object:
        return pickle.loads(self.memory[self.offsets[index] : self.offsets[index + 1]])


def read_seconds() -> dict[str, list[float]]:
    "Reading each of 100,000 records once."
    items = list(map(item_memory.record, range(100_000)))
    lists = {"shared_list": shared_list(items), "packed by hand": Packed(items)}
    samples: dict[str, list[float]] = {name: [] for name in lists}
    for _ in range(9):
        for name, held in lists.items():
            samples[name].append(seconds(lambda held=held: all(held[index] for index in range(len(items)))))
    return samples


def first_batch_seconds() -> dict[str, list[float]]:
    "From `iter` to the first batch of a later epoch over a `shared_list`. It is not shuffled."
    counts = {"a million items": item_memory.MANY, "10,000 items": item_memory.FEW}
    lists = {name: shared_list(map(item_memory.path, range(count))) for name, count in counts.items()}
    samples: dict[str, list[float]] = {name: [] for name in lists}
    loaders = {
        name: torch.utils.data.DataLoader(items, 64, num_workers=2, collate_fn=len) for name, items in lists.items()
    }
    for _ in range(16):
        for name, loader in loaders.items():
            began = time.perf_counter()
            for _ in loader:
                samples[name].append(time.perf_counter() - began)
                break
    return {name: times[1:] for name, times in samples.items()}


def scan_seconds(folder: Path) -> dict[str, list[float]]:
    "`find_bad_items` on the photos, and an epoch of them, in turns."
    dls, samples = workloads.photos(folder, 2), {"find_bad_items": [], "an epoch": []}
    for _ in range(8):
        with contextlib.redirect_stdout(io.StringIO()):  # The progress bar.
            samples["find_bad_items"].append(seconds(dls.find_bad_items))
        samples["an epoch"].append(epoch_seconds([dl.__iter__ for dl in dls.loaders]))
    return {name: times[1:] for name, times in samples.items()}


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    enable_mpfix(reuse_workers=True)
    folder = Path(sys.argv[1])
    results = {"import": import_ratios(), "operations": tensor_operations()}
    results["assignment"] = patched_ratios("x.fps = 25", TensorImage([1]))
    results |= {"callback": callback_seconds(folder), "drift": drift(folder)}
    results["same_batches"] = {f"{count} workers": same_batches_ratios(folder, count) for count in (0, 2)}
    results["tracking"] = tracking_ratios(folder)
    results |= {"read": read_seconds(), "first_batch": first_batch_seconds(), "scan": scan_seconds(folder)}
    print(json.dumps(results | {"search": search_ratios()}))
