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


def later_epochs(folder: Path) -> dict[str, object]:
    later = {}
    for workload in epochs.WORKLOADS:
        print(f"Later epochs of {workload}...", flush=True)
        later[workload] = epochs.later_epochs(workload, epochs.configurations_for(workload), folder, rounds=11)
    return {"later": later}


def first_epochs(folder: Path) -> dict[str, object]:
    first, memory = epochs.first_epoch_and_memory(folder, repeats=2)
    return {"first": first, "memory": memory}


PARTS = {
    "later": later_epochs,
    "first": first_epochs,
    "items": lambda _: {"items": item_memory.measure()},
    "forked": lambda folder: {"forked": output_of("forked_loops.py", folder)},
    "parts": lambda folder: {"parts": output_of("loop_parts.py", folder)},
    "growth": lambda folder: {"growth": output_of("growth.py", folder)},
    "optimisations": lambda folder: {"optimisations": output_of("optimisations.py", folder)},
    "exports": lambda folder: output_of("export_times.py", folder),
    "overheads": lambda folder: output_of("overheads.py", folder),
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="keep the samples of the other parts")
    parts = parser.parse_args().only
    samples = json.loads(results.SAMPLES.read_text()) | {"machine": machine()}
    with tempfile.TemporaryDirectory() as name:
        workloads.write_files(Path(name))
        for part in parts:
            print(f"Measuring the part {part!r}...", flush=True)
            samples |= json.loads(json.dumps(PARTS[part](Path(name))), parse_float=results.rounded)
            results.SAMPLES.write_text(json.dumps(samples) + "\n")
    results.main()
