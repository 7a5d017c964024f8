"""Measure everything, print the tables, and rewrite the docs' figures. Linux only; leave the machine idle meanwhile."""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import epochs
import item_memory
import psutil
import results
import whole_programs
import workloads


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("fastai", "torch"))
    hardware = f"{os.cpu_count()} cores of {model}, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"{hardware}; Linux, Python {platform.python_version()}, {versions}"


def output_of(script: str, folder: Path) -> dict[str, object]:
    "The samples of a script that needs a process of its own."
    print(f"{script}...", flush=True)
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name(script), folder]
    return json.loads(subprocess.check_output(command))


def measure(folder: Path) -> dict[str, object]:
    workloads.write_files(folder)
    later = {}
    for workload in epochs.WORKLOADS:
        print(f"Later epochs of {workload}...", flush=True)
        later[workload] = epochs.later_epochs(workload, epochs.configurations_for(workload), folder, rounds=15)
    print("First epochs and memory...", flush=True)
    first, memory = epochs.first_epoch_and_memory(folder, repeats=3)
    print("Whole programs...", flush=True)
    programs = {workload: whole_programs.seconds_in_turns(workload, folder) for workload in whole_programs.RUNS}
    print("The memory of a million items...", flush=True)
    samples = {"machine": machine(), "later": later, "first": first, "memory": memory, "programs": programs}
    samples |= {"items": item_memory.measure(), "forked": output_of("forked_loops.py", folder)}
    return samples | output_of("overheads.py", folder)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        samples = measure(Path(name))
    results.SAMPLES.write_text(json.dumps(json.loads(json.dumps(samples), parse_float=results.rounded)) + "\n")
    results.main()
