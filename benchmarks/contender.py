"""One workload under one configuration. It answers each line of its input, `epoch` or `memory`, with a number."""

import importlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import workloads


class AsTorchDataset(torch.utils.data.Dataset):
    "The items of a fastai loader, for torch's own."

    def __init__(self, dl: Any) -> None:
        self.dataset, self.after_item, self.count = dl.dataset, dl.after_item, dl.n

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.after_item(self.dataset[index])


def persistent(dl: Any) -> Callable[[], Iterator[Any]]:
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(AsTorchDataset(dl), dl.bs, dl.shuffle, drop_last=dl.drop_last, **options)
    return lambda: (dl.after_batch(tuple(batch) if isinstance(batch, list) else batch) for batch in loader)


def family() -> list[psutil.Process]:
    "This process and all below it."
    return [each for each in (psutil.Process(), *psutil.Process().children(True)) if each.status() != "zombie"]


def megabytes() -> float:
    "The proportional set size of the family, which counts a shared page once."
    return sum(each.memory_full_info().pss for each in family()) / 1e6


def epoch_seconds(passes: list[Callable[[], Iterator[Any]]]) -> float:
    began = time.perf_counter()
    for begin in passes:
        for _ in begin():
            pass
    return time.perf_counter() - began


def main(workload: str, configuration: str, folder: str) -> None:
    who, _, method = configuration.partition(" ")
    if who == "ours":
        importlib.import_module("fastai_mpfix")
    if who in ("ours", "stock"):
        multiprocessing.set_start_method(method, force=True)
    dls = getattr(workloads, workload)(Path(folder), 2 if method else 0)
    passes = [persistent(dl) if who == "torch" else dl.__iter__ for dl in dls.loaders]
    print(0, flush=True)
    for request in sys.stdin:
        if request.strip() == "epoch":
            print(epoch_seconds(passes), flush=True)
        else:
            print([megabytes() for index, _ in enumerate(passes[0]()) if index == 0][0], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
