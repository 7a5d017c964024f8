"""One workload under one configuration. It answers each line of its input, `epoch` or `memory`, with a number."""

import importlib
import multiprocessing
import sys
import time
from pathlib import Path

import peers
import psutil
import workloads


def family() -> list[psutil.Process]:
    "This process and all below it."
    return [each for each in (psutil.Process(), *psutil.Process().children(True)) if each.status() != "zombie"]


def megabytes() -> float:
    "The proportional set size of the family, which counts a shared page once."
    return sum(each.memory_full_info().pss for each in family()) / 1e6


def epoch_seconds(passes: list[peers.Pass]) -> float:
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
        multiprocessing.set_start_method("spawn" if method == "kept" else method, force=True)
    dls = getattr(workloads, workload)(Path(folder), 2 if who in ("ours", "stock") else 0)
    if method == "kept":
        dls.persistent_workers = True
    if configuration in peers.FOR_EACH_LOADER:
        passes = list(map(peers.FOR_EACH_LOADER[configuration], dls.loaders))
    else:
        passes = [peers.limit(dls.loaders)] if configuration == "limit" else [dl.__iter__ for dl in dls.loaders]
    print(0, flush=True)
    for request in sys.stdin:
        if request.strip() == "epoch" and configuration == "grain":
            epoch_seconds(passes)  # It uses up what grain read ahead during the others' turns.
            seconds = epoch_seconds(passes)
            time.sleep(1)  # So that its reading ahead is over before the next turn.
            print(seconds, flush=True)
        elif request.strip() == "epoch":
            print(epoch_seconds(passes), flush=True)
        else:
            print([megabytes() for index, _ in enumerate(passes[0]()) if index == 0][0], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
