"""DataLoader workers that give what num_workers=0 gives, faster, under every start method."""

__version__ = "0.1.0"

import sys
from typing import TYPE_CHECKING, Any

from .checks.targets import check_pickle
from .closures import picklable
from .loaders.context import worker_context
from .lazy import per_worker
from .patches import disable_mpfix, enable_mpfix
from .workers.pool import stop_workers
from .report import PickleCheckError, PickleReport
from .parent_state.surroundings import on_worker_start

if TYPE_CHECKING:
    from .callback import PickleCheckCallback

__all__ = [
    "PickleCheckCallback",
    "PickleCheckError",
    "PickleReport",
    "check_pickle",
    "disable_mpfix",
    "enable_mpfix",
    "on_worker_start",
    "per_worker",
    "picklable",
    "stop_workers",
    "worker_context",
]


def __getattr__(name: str) -> Any:
    # The callback alone needs fastai, which the worker of a plain torch loader should not have to import.
    if name == "PickleCheckCallback":
        from .callback import PickleCheckCallback

        return PickleCheckCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A pickle names a function or class by its module. These are the modules that format 1 named and that have moved.
_MOVED = {
    "check": "checks.targets",
    "context": "loaders.context",
    "export": "exports.save",
    "pool": "workers.pool",
    "state": "parent_state.surroundings",
}
for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_new}"]

enable_mpfix()
