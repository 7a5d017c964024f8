"""DataLoader workers that give what num_workers=0 gives, faster, under every start method."""

__version__ = "0.1.0"

import sys

from .callback import PickleCheckCallback
from .checks.profiling import profile_loader
from .checks.targets import check_pickle
from .closures import picklable
from .loaders.context import worker_context
from .lazy import per_worker
from .patches import disable_mpfix, enable_mpfix
from .workers.pool import stop_workers
from .report import PickleCheckError, PickleReport
from .loaders.in_process import no_workers
from .loaders.replay import replay_failure
from .parent_state.start_hooks import on_worker_start

__all__ = [
    "PickleCheckCallback",
    "PickleCheckError",
    "PickleReport",
    "check_pickle",
    "disable_mpfix",
    "enable_mpfix",
    "no_workers",
    "on_worker_start",
    "per_worker",
    "picklable",
    "profile_loader",
    "replay_failure",
    "stop_workers",
    "worker_context",
]

# A pickle names a function or class by its module. These are the modules that format 1 named and that have moved.
_MOVED = {
    "check": "checks.targets",
    "context": "loaders.context",
    "export": "exports.save",
    "pool": "workers.pool",
    "state": "parent_state.start_hooks",
}
for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_new}"]

# New pickles name these functions by the package alone, so that no later move can break them.
_FUNCTIONS = check_pickle, no_workers, on_worker_start, profile_loader, replay_failure, stop_workers, worker_context
for _function in _FUNCTIONS:
    _function.__module__ = __name__

enable_mpfix()
