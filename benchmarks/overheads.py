"""What the package costs. Run as a script, it prints each measure's samples as JSON."""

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

import torch
import workloads
from contender import epoch_seconds, family, megabytes
from fastai.vision.all import Learner, TensorImage

from fastai_mpfix import PickleCheckCallback, check_pickle, disable_mpfix, enable_mpfix, stop_workers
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
        enable_mpfix()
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


def scaling(folder: Path) -> dict[str, list[float]]:
    "The hand-over of a million paths over that of 100,000, to warm workers."

    def two_epochs(count: int) -> list[float]:
        passes = [dl.__iter__ for dl in workloads.manifest(folder, 2, count).loaders]
        return [epoch_seconds(passes), epoch_seconds(passes)]

    pairs = []
    for _ in range(3):
        stop_workers()  # So that no earlier dataset is dropped on the clock.
        two_epochs(64)
        pairs.append((two_epochs(100_000), two_epochs(1_000_000)))
    return {name: [large[i] / small[i] for small, large in pairs] for i, name in enumerate(("first", "later"))}


def callback_seconds(folder: Path) -> list[float]:
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    learn = Learner(workloads.digits(folder, 2), model, cbs=PickleCheckCallback())
    return [seconds(learn.pickle_check.before_fit) for _ in range(6)][1:]


def same_batches_ratios(folder: Path, workers: int, rounds: int = 16) -> list[float]:
    "An epoch of the digits with `same_batches` over one without, in turns and in either order."
    passes, ratios = [dl.__iter__ for dl in workloads.digits(folder, workers).loaders], []
    epoch_seconds(passes)
    for turn in range(rounds):
        times = {}
        for is_on in (True, False) if turn % 2 else (False, True):
            enable_mpfix(same_batches=is_on)
            times[is_on] = epoch_seconds(passes)
        ratios.append(times[True] / times[False])
    enable_mpfix()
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


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    folder = Path(sys.argv[1])
    results = {"import": import_ratios(), "operations": tensor_operations()}
    results["assignment"] = patched_ratios("x.fps = 25", TensorImage([1]))
    results |= {"callback": callback_seconds(folder), "drift": drift(folder), "scaling": scaling(folder)}
    results["same_batches"] = {f"{count} workers": same_batches_ratios(folder, count) for count in (0, 2)}
    results["tracking"] = tracking_ratios(folder)
    print(json.dumps(results | {"search": search_ratios()}))
