"""DataLoader workers that give what num_workers=0 gives, faster, under every start method."""

__version__ = "0.1.0"

import sys

from .callback import PickleCheckCallback
from .checks.profiler.profiling import profile_loader
from .checks.targets import check_pickle
from .closures import picklable
from .loaders.loop.context import worker_context
from .lazy import per_worker
from .patches import disable_mpfix, enable_mpfix
from .workers.pool import stop_workers
from .report import PickleCheckError, PickleReport
from .loaders.debugging.in_process import no_workers
from .loaders.debugging.replay import replay_failure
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

# A pickle names a function or class by its module. These are those that formats 1 and 2 named, and that have moved.
_MOVED = {
    "check": "checks.targets",
    "context": "loaders.loop.context",
    "export": "exports.save",
    "pool": "workers.pool",
    "state": "parent_state.start_hooks",
    "loaders.context": "loaders.loop.context",
    "checks.profile_report": "checks.profiler.profile_report",
}
for _old, _new in _MOVED.items():
    _folder, _, _name = f"{__name__}.{_old}".rpartition(".")
    vars(sys.modules[_folder])[_name] = sys.modules[f"{_folder}.{_name}"] = sys.modules[f"{__name__}.{_new}"]

# New pickles name these functions by the package alone, so that no later move can break them.
_FUNCTIONS = check_pickle, no_workers, on_worker_start, profile_loader, replay_failure, stop_workers, worker_context
for _function in _FUNCTIONS:
    _function.__module__ = __name__

enable_mpfix()
