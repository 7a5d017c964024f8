"""Where the time of an epoch goes. Run as a script, it prints each part's samples as JSON.

A worker is always in one of the parts, from the start of a loop to its end. So the parts, as means over the two
workers, add up to the epoch. Spawned workers replay this script, and so have its notes too.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workloads

from fastai_mpfix.loaders.loop import worker_side

JOB, WORK, CORE, TRANSPORT, INDICES, TAIL = PARTS = (
    "starting workers and sending the job",
    "loading and collating items",
    "waiting for a core",
    "transport",
    "waiting for indices",
    "the idle tail of a loop",
)
FIRST_BATCH = "(the main process's wait for a first batch)"
CONFIGURATIONS = [("digits", "kept"), ("photos", "kept"), ("arrays", "kept"), ("digits", "forkserver")]


def note(event: str) -> None:
    with open(os.environ["LOOP_NOTES"], "a") as notes:
        print(os.getpid(), event, time.monotonic(), time.thread_time(), file=notes)


def get_noted(get: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        indices = get(*args, **kwargs)
        note("begun")
        return indices

    return noted


def put_noted(put: Callable[..., None]) -> Callable[..., None]:
    def noted(*args: Any) -> None:
        note("made")
        put(*args)
        note("sent")

    return noted


worker_side._Indices.get = get_noted(worker_side._Indices.get)
worker_side._Batches.put = put_noted(worker_side._Batches.put)


def parts_of_worker(events: list[tuple[str, float, float]], began: float, ended: float) -> Counter[str]:
    parts: Counter[str] = Counter()
    while events[-1][0] != "sent":
        events.pop()
    parts[JOB] = events[0][1] - began
    parts[TAIL] = ended - events[-1][1]
    for (_, wall_before, processor_before), (event, wall, processor) in zip(events, events[1:]):
        seconds, busy = wall - wall_before, processor - processor_before
        if event == "begun":
            parts[INDICES] += seconds
        else:
            parts[WORK if event == "made" else TRANSPORT] += busy
            parts[CORE] += seconds - busy
    return parts


def parts_of_loop(dl: Any) -> Counter[str]:
    notes = Path(os.environ["LOOP_NOTES"])
    notes.write_text("")
    began = time.monotonic()
    arrivals = [time.monotonic() for _ in dl]
    ended = time.monotonic()
    events = defaultdict(list)
    for line in notes.read_text().splitlines():
        worker, event, wall, processor = line.split()
        events[worker].append((event, float(wall), float(processor)))
    parts = Counter({FIRST_BATCH: arrivals[0] - began})
    for own in events.values():
        parts.update({name: seconds / len(events) for name, seconds in parts_of_worker(own, began, ended).items()})
    return parts


def measure(folder: Path, workload: str, how: str, rounds: int = 11) -> dict[str, list[float]]:
    multiprocessing.set_start_method("spawn" if how == "kept" else how, force=True)
    dls = getattr(workloads, workload)(folder, 2)
    dls.persistent_workers = how == "kept"
    samples: dict[str, list[float]] = {name: [] for name in (*PARTS, FIRST_BATCH)}
    for _ in range(2 + rounds):
        loops = [parts_of_loop(dl) for dl in dls.loaders]
        for name, values in samples.items():
            values.append(sum(parts[name] for parts in loops))
    return {name: values[2:] for name, values in samples.items()}


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as file:
        os.environ["LOOP_NOTES"] = file.name
        folder = Path(sys.argv[1])
        print(json.dumps({f"{name}, {how}": measure(folder, name, how) for name, how in CONFIGURATIONS}))
