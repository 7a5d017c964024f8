"""Plain torch loops under fork, with the patches on and off. Run as a script, it prints the samples as JSON."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from clocks import processor_seconds
from torch.utils.data import DataLoader

from fastai_mpfix import disable_mpfix, enable_mpfix


@dataclass
class Made:
    "A dataset that makes each item from its index, and may hold something more."

    count: int
    make: Callable[[int], object]
    held: object = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> object:
        return self.make(index)


def encoded(index: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.full(24, index), "attention_mask": np.ones(24, np.int64)}


def with_mask(items: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(items), torch.ones(512, 512, dtype=torch.bool).triu().expand(len(items), 16, -1, -1)


def records(count: int) -> list[dict[str, object]]:
    return [{"name": f"clip_{index}.wav", "speaker": index % 100} for index in range(count)]


def loops() -> dict[str, list[DataLoader]]:
    "For each workload, the loaders that one turn goes through."

    def loader(dataset: object, size: int, collate: Callable | None = None) -> DataLoader:
        return DataLoader(dataset, size, num_workers=2, collate_fn=collate, multiprocessing_context="fork")

    table = np.zeros((100_000, 16), np.float32)
    return {
        "lists of small arrays": [loader(Made(30_000, encoded), 256, list)],
        "batches of four strings": [loader(Made(20_000, hex), 4)],
        "batches of four small tensors": [loader(Made(4000, lambda _: torch.ones(8)), 4)],
        "rows of a table": [loader(Made(len(table), table.__getitem__), 512)],
        "short loops beside 20,000 records": [loader(Made(64, abs, records(20_000)), 8)] * 8,
        "500,000 records": [loader(records(500_000), 512)],
        "an expanded mask": [loader(range(6400), 32, with_mask)],
    }


def go_through(loaders: list[DataLoader]) -> None:
    for loader in loaders:
        for _ in loader:
            pass


def measure(rounds: int = 15) -> dict[str, dict[str, list[float]]]:
    samples = {}
    for name, loaders in loops().items():
        times = samples[name] = defaultdict(list)
        for _ in range(rounds):
            for who, switch in (("stock fork", disable_mpfix), ("ours fork", enable_mpfix)):
                switch()
                own, workers = processor_seconds(functools.partial(go_through, loaders))
                times[who].append(own + workers)
                times[f"{who}, workers"].append(workers)
    return samples


if __name__ == "__main__":
    print(json.dumps(measure()))
