"""Times epochs. Each configuration has a process of its own, and they take turns."""

import contextlib
import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

WORKLOADS = ["tiny", "digits", "photos", "arrays", "manifest"]
CONFIGURATIONS = ["num_workers=0", "stock fork", "torch persistent", "ours fork", "ours kept"]
NEW_INTERPRETERS = ["stock spawn", "stock forkserver", "ours spawn"]  # Each of their epochs takes many seconds.
WITH_NEW_WORKERS = ["tiny", "digits", "photos", "arrays"]
BESIDE_PEERS = ["digits", "photos", "arrays"]
_OPTIONAL_PEERS = {"grain": "grain", "SPDL threads": "spdl", "torchdata threads": "torchdata"}
Samples = dict[str, list[float]]


def configurations_for(workload: str) -> list[str]:
    "With the limit and whichever other loaders are installed, where loading is most of the work."
    names = list(CONFIGURATIONS)
    if workload in WITH_NEW_WORKERS:
        names += ["ours forkserver", *NEW_INTERPRETERS]
    if workload in BESIDE_PEERS:
        names += ["limit", *(name for name, module in _OPTIONAL_PEERS.items() if importlib.util.find_spec(module))]
    return names


class Contender:
    "A running `contender.py`."

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def read(self) -> float:
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args} ended with status {self.process.wait()}")
        return float(line)

    def ask(self, request: str) -> float:
        print(request, file=self.process.stdin, flush=True)
        return self.read()


@contextlib.contextmanager
def contenders(workload: str, configurations: list[str], folder: Path) -> Iterator[dict[str, Contender]]:
    "A process for each configuration, with its loaders built."
    command = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("contender.py")), workload]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        running = {
            name: Contender(stack.enter_context(subprocess.Popen([*command, name, str(folder)], **pipes)))
            for name in configurations
        }
        for each in running.values():
            each.read()
        yield running


def later_epochs(workload: str, configurations: list[str], folder: Path, rounds: int) -> Samples:
    "The seconds of each epoch after the first. New interpreters need no first, and sit out most rounds."
    samples: Samples = {name: [] for name in configurations}
    with contenders(workload, configurations, folder) as running:
        for name in [name for name in configurations if name not in NEW_INTERPRETERS]:
            running[name].ask("epoch")
        for turn in range(rounds):
            start = turn % len(configurations)  # So that none always follows the same other.
            for name in configurations[start:] + configurations[:start]:
                if name not in NEW_INTERPRETERS or turn % 6 == 2:
                    samples[name].append(running[name].ask("epoch"))
    return samples


def first_epoch_and_memory(folder: Path, repeats: int) -> tuple[Samples, Samples]:
    "On the digits, in new processes that run alone, since neighbours would share in the libraries' pages."
    first: Samples = {name: [] for name in ("stock spawn", "torch persistent", "ours kept")}
    memory: Samples = {name: [] for name in first}
    for _ in range(repeats):
        for name in first:
            with contenders("digits", [name], folder) as running:
                first[name].append(running[name].ask("epoch"))
                memory[name].append(running[name].ask("memory"))
    return first, memory
