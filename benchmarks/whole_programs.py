"""A program that gives no worker count, where stock has no workers. Run as a script, it prints its own seconds."""

import importlib
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import workloads
from contender import epoch_seconds


class Run(NamedTuple):
    epochs: int
    repeats: int


RUNS = {"tiny": Run(3, 7), "digits": Run(3, 7), "photos": Run(20, 3)}


def seconds_in_turns(workload: str, folder: Path) -> dict[str, list[float]]:
    "The program's time in new processes, with the package and without."
    samples: dict[str, list[float]] = {"ours": [], "stock": []}
    for _ in range(RUNS[workload].repeats):
        for who, times in samples.items():
            times.append(
                float(subprocess.check_output([sys.executable, "-W", "ignore", __file__, workload, who, folder]))
            )
    return samples


def main(workload: str, who: str, folder: str) -> None:
    if who == "ours":
        importlib.import_module("fastai_mpfix")
    multiprocessing.set_start_method("spawn", force=True)
    sys.platform = "darwin"
    began = time.perf_counter()
    dls = getattr(workloads, workload)(Path(folder), None)
    for _ in range(RUNS[workload].epochs):
        epoch_seconds([dl.__iter__ for dl in dls.loaders])
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
