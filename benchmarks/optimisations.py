"""What each optimisation gains: the time without it over the time with it. Run as a script, it prints them as JSON.

Each is taken out of this process in turns. The workers are forked, so they lack it too.
"""

import contextlib
import json
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import plum
import torch
import workloads
from clocks import processor_seconds
from fastai.vision.all import TensorImage

# Read before the package replaces them.
STOCK_RESOLVE, STOCK_SET_META = plum.Function.resolve_method, torch.Tensor.set_meta

from fastai_mpfix.loaders.loop import worker_side  # noqa: E402
from fastai_mpfix.loaders.views import fastai_view  # noqa: E402
from fastai_mpfix.workers import serve  # noqa: E402

# By name: the workload that it is meant for, and what to put back to take it out.
OPTIMISATIONS: dict[str, tuple[str, Any, str, Any]] = {
    "Remembering that a transform has no rule for a type": ("digits", plum.Function, "resolve_method", STOCK_RESOLVE),
    "Copying a tensor's attributes past the watch": ("operations", torch.Tensor, "set_meta", STOCK_SET_META),
    "Short stacks when torch seeds a device": ("tiny", worker_side, "_quick_seeding_patches", list),
    "Keeping freed memory in a worker": ("arrays", serve, "keep_freed_memory", int),
    "Freeing a batch's items before the next": ("arrays", fastai_view, "_handed_over", lambda cut, items: cut(items)),
}


def action_for(workload: str, folder: Path) -> Callable[[], object]:
    if workload == "operations":
        timer = timeit.Timer("x + x", globals={"x": TensorImage(torch.ones(4, 4))})
        return lambda: timer.timeit(5000)
    dls = getattr(workloads, workload)(folder, 2)
    return lambda: [len(batch) for dl in dls.loaders for batch in dl]


def gains(action: Callable[[], object], without: Any, rounds: int = 30) -> list[float]:
    action()
    ratios = []
    for turn in range(rounds):
        seconds = {}
        for is_out in (True, False) if turn % 2 else (False, True):
            with without if is_out else contextlib.nullcontext():
                seconds[is_out] = sum(processor_seconds(action))
        ratios.append(seconds[True] / seconds[False])
    return ratios


if __name__ == "__main__":
    results = {}
    for name, (workload, *replacement) in OPTIMISATIONS.items():
        results[f"{name} ({workload})"] = gains(
            action_for(workload, Path(sys.argv[1])), mock.patch.object(*replacement)
        )
    print(json.dumps(results))
