"""DataLoader workers that give what num_workers=0 gives, under every start method

Modules:

- `fastai_mpfix.batches.batch_pickler`: A batch, from worker to parent
- `fastai_mpfix.batches.buffers`: Shared memory that batches are collated into, again and again
- `fastai_mpfix.batches.collation`: Stacking a batch once, into a buffer that is used again
- `fastai_mpfix.batches.comparison`: The fields in which two batches differ
- `fastai_mpfix.batches.errors`: An exception, from worker to parent
- `fastai_mpfix.callback`: Check a Learner before it trains
- `fastai_mpfix.checks.bad_items`: What `find_bad_items` returns
- `fastai_mpfix.checks.copies`: A loader for a check to use, in place of the live one
- `fastai_mpfix.checks.loader_checks`: What can be wrong with one loader
- `fastai_mpfix.checks.profiler.profile_report`: Where the time goes, as text and as tables with bars
- `fastai_mpfix.checks.profiler.profiling`: Is the loader the bottleneck, which transform is slow, and how many workers?
- `fastai_mpfix.checks.profiler.stage_times`: The seconds that each transform takes, less those of any transform inside it
- `fastai_mpfix.checks.profiler.step_time`: How long a training step takes and waits for data, with no weight changed
- `fastai_mpfix.checks.profiler.throughput`: A loader's batches at any worker count, timed, with the loader left as it was
- `fastai_mpfix.checks.scan.blame`: From the batches that fail to the items that are the cause
- `fastai_mpfix.checks.scan.faults`: What can be wrong with an item or a batch, and the words for it
- `fastai_mpfix.checks.scan.inspector`: Makes a batch as the loop does, but goes on after an error
- `fastai_mpfix.checks.scan.labels`: A mask value or class index that the loss cannot take
- `fastai_mpfix.checks.scan.next_step`: How to build the loaders again without the bad items
- `fastai_mpfix.checks.scan.scanning`: Every item that would stop a fit, found in one pass
- `fastai_mpfix.checks.scan.schedule`: The keys that a loader can give, in its own batches
- `fastai_mpfix.checks.scan.trials`: Any batch of a loader's items, made and judged
- `fastai_mpfix.checks.scan.values`: NaN and infinity in a batch
- `fastai_mpfix.checks.summary`: How much a worker is sent, and how much memory its copies take
- `fastai_mpfix.checks.targets`: Every culprit, with its path, the reason and the fix
- `fastai_mpfix.closures`: Lambdas, closures and notebook functions in a form that the standard pickler takes
- `fastai_mpfix.core.cloudpickle_internals`: The one place that takes cloudpickle's reductions apart
- `fastai_mpfix.core.fastai_internals`: The one place that uses the private names of fastai and fastcore
- `fastai_mpfix.core.first_use`: Does this worker seek in a file, or read on from where it stands?
- `fastai_mpfix.core.functions`: What a function uses, and what a module or a class holds
- `fastai_mpfix.core.groups`: Patches that depend on each other are applied whole, or not at all
- `fastai_mpfix.core.import_hook`: Act on a module when it is imported, without importing it
- `fastai_mpfix.core.locks`: A lock for the package's global state
- `fastai_mpfix.core.memory.descriptors`: Which file is this, and what opens it again?
- `fastai_mpfix.core.memory.shared_memory`: Memory with no name, which cannot outlive its users
- `fastai_mpfix.core.memory.system_memory`: How much memory is left for workers, inside a container or a cluster's job too
- `fastai_mpfix.core.memory.tensor_memory`: Tensors over bytes, and the bytes under a tensor
- `fastai_mpfix.core.notices`: Warnings that are given once, and guesses that end in one
- `fastai_mpfix.core.objects`: Looking into objects without running their code
- `fastai_mpfix.core.origins`: Whose code is this, a library's or the user's, and can a new process import it?
- `fastai_mpfix.core.patching`: One change to another library, with its reason and its way back
- `fastai_mpfix.core.plum_internals`: The one place that uses plum's private names
- `fastai_mpfix.core.random_state`: The process-wide generators of `random`, numpy and torch
- `fastai_mpfix.core.torch_internals`: The one place that uses torch's private names, apart from the table of patches
- `fastai_mpfix.core.undo`: Changes to other people's objects, and the way back
- `fastai_mpfix.culprits.advice`: The reason and the fix for each kind of culprit
- `fastai_mpfix.culprits.expressions`: Expressions that lead to an object
- `fastai_mpfix.culprits.factories`: The call that makes a handle again
- `fastai_mpfix.culprits.locate`: The path from what the user holds to an object inside it
- `fastai_mpfix.culprits.problems`: From a pickler's failures to a report
- `fastai_mpfix.culprits.tolerant`: A pickler and an unpickler that note their failures and go on
- `fastai_mpfix.culprits.user_names`: What the user's code calls an object, or a library's function
- `fastai_mpfix.demo`: What `python -m fastai_mpfix` runs
- `fastai_mpfix.exports.elapsed`: A loaded tabular model refuses an `Elapsed` column in another unit than in training
- `fastai_mpfix.exports.empty_loaders`: What an export keeps of a Learner's data
- `fastai_mpfix.exports.first_prediction`: An export that opens and then fails names the libraries that have changed
- `fastai_mpfix.exports.leftovers`: Plots and copies of the last batch stay out of an export
- `fastai_mpfix.exports.load`: `load_learner` for files from other systems and Pythons, with clear errors
- `fastai_mpfix.exports.old_losses`: The Dice loss of fastai 2.4.1 to 2.5.2
- `fastai_mpfix.exports.old_names`: An unpickler for a file whose classes have moved or gone
- `fastai_mpfix.exports.old_objects`: Giving each what today's classes expect of it
- `fastai_mpfix.exports.old_rules`: A transform of fastai 2.7 or earlier chooses the rule that it chose then
- `fastai_mpfix.exports.relics`: What an object loads as when its class has no successor
- `fastai_mpfix.exports.save`: A file that travels, written without risk to the Learner or to the previous file
- `fastai_mpfix.exports.stripping`: What a Learner leaves behind when it is exported
- `fastai_mpfix.exports.versions`: Which Python and libraries wrote a file, and which of them differ here
- `fastai_mpfix.jobs.definitions`: A notebook's classes and functions, on their way to a worker and back in a batch
- `fastai_mpfix.jobs.digests`: A hash that is equal in two processes if a variable holds the same in both
- `fastai_mpfix.jobs.holders`: Whether a tensor or a memory map belongs to the dataset, or only to a global
- `fastai_mpfix.jobs.job`: A worker's work, pickled with all that it needs
- `fastai_mpfix.jobs.job_pickler`: One pickler for everything that goes to a spawned worker
- `fastai_mpfix.jobs.large_containers`: A million paths are handed over once, until they change
- `fastai_mpfix.jobs.large_data`: Large arrays and long lists, sent to spawned workers without a copy for each
- `fastai_mpfix.jobs.late_patches`: The program's changes to libraries that a worker may never import
- `fastai_mpfix.jobs.library_hooks`: The code that the program has registered with Pillow and numpy
- `fastai_mpfix.jobs.main_globals`: Which globals of a notebook or script go to a worker with a function
- `fastai_mpfix.jobs.session`: What a worker holds for its job
- `fastai_mpfix.jobs.shared_lists`: A read-only list that all workers read from one copy
- `fastai_mpfix.jobs.state.assignments`: The attributes of libraries that the program's own text assigns
- `fastai_mpfix.jobs.state.fastai_modules`: Which of fastai's modules a worker must import
- `fastai_mpfix.jobs.state.flags`: The variables that guard set-up, which each process must have for itself
- `fastai_mpfix.jobs.state.main_script`: When a spawned worker runs the script's top level, and when it does not
- `fastai_mpfix.jobs.state.settings`: Which variables a module or a class has, and which values are plain data
- `fastai_mpfix.jobs.state.snapshot`: Whether loading has changed the user's own objects
- `fastai_mpfix.jobs.state.start_hooks`: Set-up that the package cannot see, run in every worker
- `fastai_mpfix.jobs.state.surroundings`: The process-wide state that a spawned worker is given before its work
- `fastai_mpfix.jobs.state.top_level_handles`: A file or database that the worker has opened already
- `fastai_mpfix.jobs.state.user_modules`: The user's own modules, and whether a new import would give the code that is running
- `fastai_mpfix.jobs.state.user_patches`: Patches, added rules and settings, which importing a module again would not repeat
- `fastai_mpfix.jobs.state.user_state`: The objects of the user's that loading an item can reach, each with its path
- `fastai_mpfix.jobs.unpacking`: Loading, in a worker, the work that the parent has pickled
- `fastai_mpfix.jobs.unused_methods`: A method that loading never calls goes to a worker without its troublesome globals
- `fastai_mpfix.jobs.variables`: What the program has changed in its own modules, on its way to a worker
- `fastai_mpfix.lazy`: For video readers, clients and other handles that each process must make for itself
- `fastai_mpfix.loaders.count.fastai_options`: The worker options that fastai overrules or drops
- `fastai_mpfix.loaders.count.kept_workers`: `persistent_workers=True` on fastai's loaders
- `fastai_mpfix.loaders.count.worker_count`: How many workers a fastai loader has, and who chose the number
- `fastai_mpfix.loaders.debugging.connections`: Workers that have one socket would read each other's replies
- `fastai_mpfix.loaders.debugging.in_process`: Every loader in this process, for a debugger
- `fastai_mpfix.loaders.debugging.last_lines`: The end of a traceback names the item, and the next step
- `fastai_mpfix.loaders.debugging.lost_state`: A worker says when loading changes the user's objects, which the main process will never see
- `fastai_mpfix.loaders.debugging.repeats`: A spawned worker cannot read on from where another process has stopped
- `fastai_mpfix.loaders.debugging.replay`: The batch that failed in a worker, loaded again where a debugger can see it
- `fastai_mpfix.loaders.debugging.whereabouts`: Which item a worker failed on, died on or is stuck on
- `fastai_mpfix.loaders.items.copier`: A copy of a loader, whoever wrote its classes
- `fastai_mpfix.loaders.items.draws`: One seed, one run, at any worker count
- `fastai_mpfix.loaders.items.fixed_generators`: The random generators that the code of a dataset reads, and never draws from
- `fastai_mpfix.loaders.items.search`: A cheap search for the random generators, files and GPU tensors that a dataset holds
- `fastai_mpfix.loaders.loop.context`: The multiprocessing context that loaders get
- `fastai_mpfix.loaders.loop.crews`: Which loaders keep their workers, and which share them
- `fastai_mpfix.loaders.loop.indices`: What a sampler yields, on its way to a worker
- `fastai_mpfix.loaders.loop.iterator`: Giving torch's iterator a loop, and ending it when Ctrl-C leaves it in doubt
- `fastai_mpfix.loaders.loop.loop`: The parent's side of one of torch's iterators, from its workers' start to their end
- `fastai_mpfix.loaders.loop.plan`: What the package asks of one loop, beyond what its loader says
- `fastai_mpfix.loaders.loop.queues`: What torch's iterator takes for its queues, its event and its processes
- `fastai_mpfix.loaders.loop.reseeding`: Fresh draws from the random generators that items advance, and from no other
- `fastai_mpfix.loaders.loop.same_batches`: Seeding each batch of torch's iterators, with workers and without
- `fastai_mpfix.loaders.loop.worker_side`: torch's own worker loop, given our queues
- `fastai_mpfix.loaders.pools`: Process pools that take notebook definitions, and can start in a Windows notebook
- `fastai_mpfix.loaders.views.fastai_view`: All that the package asks of a loader, answered for fastai's
- `fastai_mpfix.loaders.views.order`: How a loader chooses the items of each batch
- `fastai_mpfix.loaders.views.torch_view`: All that the package asks of a loader, answered for torch's
- `fastai_mpfix.loaders.views.tracking`: Which item a worker is loading
- `fastai_mpfix.loaders.views.view`: One way to look at a loader, whether it is torch's or fastai's
- `fastai_mpfix.patches`: The one table of what this package changes in other libraries
- `fastai_mpfix.pickling.by_value`: cloudpickle, with what fastai and notebooks need added
- `fastai_mpfix.pickling.databases`: HDF5 files, LMDB environments and SQLite connections, opened again with their options
- `fastai_mpfix.pickling.finalizers`: In a worker, a copied object's `__del__` runs only if loading has changed the object
- `fastai_mpfix.pickling.handles`: Files, connections, locks and generators that can be made again
- `fastai_mpfix.pickling.memory_maps`: A numpy `memmap`, mapped again and not copied
- `fastai_mpfix.pickling.mp_objects`: `mp.Value`, locks, queues, sockets and shared tensors, for a running worker
- `fastai_mpfix.pickling.open_files`: A read position that no other process shares
- `fastai_mpfix.pickling.portable`: Pickles that load on another Python version and another operating system
- `fastai_mpfix.pickling.source`: Bytecode holds for one Python version; source holds for others too
- `fastai_mpfix.report`: What is wrong, where it is, and what to do
- `fastai_mpfix.shadows`: `t.size = 8` without `'int' object is not callable`
- `fastai_mpfix.tensors`: Subclasses that keep their class, attributes, values and leaf status
- `fastai_mpfix.workers.channel`: One two-way pipe between the parent and each worker
- `fastai_mpfix.workers.executor`: Notebook functions and classes for fastcore's `ProcessPoolExecutor`
- `fastai_mpfix.workers.fork_server`: The process that has imported torch and fastai, and from which forkserver's workers are forked
- `fastai_mpfix.workers.handle`: The parent's hold on one worker process
- `fastai_mpfix.workers.inherited_files`: A read position of its own for each forked worker that seeks
- `fastai_mpfix.workers.launch`: Which start method, and how to start a process without running the script again
- `fastai_mpfix.workers.link`: The worker's end of its channel
- `fastai_mpfix.workers.messages`: All that the parent and a worker say to each other, and the states that follow
- `fastai_mpfix.workers.options`: What `enable_mpfix` was last told
- `fastai_mpfix.workers.output`: The log records, warnings and prints of a spawned worker that would otherwise be lost
- `fastai_mpfix.workers.pool`: Starting, lending and ending the workers of this process
- `fastai_mpfix.workers.remote_load`: Dump here, load in another process, and name whatever failed
- `fastai_mpfix.workers.serve`: A worker's life
- `fastai_mpfix.workers.watching.children`: An item may start a process, which is ended only after a crash or Ctrl-C
- `fastai_mpfix.workers.watching.deadlock`: A forked worker that provably cannot wake
- `fastai_mpfix.workers.watching.progress`: What a worker is doing, where the parent can read it even after a crash
- `fastai_mpfix.workers.written_files`: Nothing that a job writes is left in a buffer"""

__version__ = "0.1.0"

# Each `nbdev-export` writes a list of all modules as this file's docstring. A user who
# calls `help(fastai_mpfix)` needs to know what to call, so that is replaced here.
__doc__ = """DataLoader workers that give what num_workers=0 gives

    from fastai_mpfix import *

The import mends every fastai and torch DataLoader in the process. On Windows and
macOS, pass num_workers=4, persistent_workers=True to keep workers between epochs.

When a loader fails or is slow:
    find_bad_items(dls)      lists every item that would stop a fit
    replay_failure()         loads the batch that failed here, for %debug
    with no_workers():       loads in this process, so that breakpoints work
    profile_loader(dls)      finds the slow transform, and the best num_workers

To check before training:
    check_pickle(learn)      names what cannot reach a worker, with the fix
    PickleCheckCallback()    does so before each fit and lr_find

For a dataset:
    per_worker(f, *args)     a reader or client that each process makes for itself
    shared_list(items)       a long list that all workers read from one copy
    picklable(block)         turns closures and lambdas into partials that pickle

Setting up: on_worker_start, worker_context, stop_workers, enable_mpfix, disable_mpfix
"""

import sys

from .callback import PickleCheckCallback
from .checks.profiler.profiling import profile_loader
from .checks.scan.scanning import find_bad_items
from .checks.targets import check_pickle
from .closures import picklable
from .loaders.loop.context import worker_context
from .lazy import per_worker
from .patches import disable_mpfix, enable_mpfix
from .workers.pool import stop_workers
from .report import PickleCheckError, PickleReport
from .loaders.debugging.in_process import no_workers
from .loaders.debugging.replay import replay_failure
from .jobs.state.start_hooks import on_worker_start
from .jobs.shared_lists import shared_list

__all__ = ["enable_mpfix", "disable_mpfix", "stop_workers", "worker_context", "on_worker_start"]  # Setting up.
__all__ += ["picklable", "per_worker", "shared_list"]  # For a dataset.
__all__ += ["check_pickle", "PickleCheckCallback", "PickleCheckError", "PickleReport"]  # Checks.
__all__ += ["no_workers", "replay_failure", "find_bad_items", "profile_loader"]  # Debugging.

# A pickle names a function or class by its module. These are those that formats 1 and 2 named, and that have moved.
_MOVED = {
    "check": "checks.targets",
    "context": "loaders.loop.context",
    "export": "exports.save",
    "pool": "workers.pool",
    "state": "jobs.state.start_hooks",
    "loaders.context": "loaders.loop.context",
    "checks.profile_report": "checks.profiler.profile_report",
}
for _old, _new in _MOVED.items():
    _folder, _, _name = f"{__name__}.{_old}".rpartition(".")
    vars(sys.modules[_folder])[_name] = sys.modules[f"{_folder}.{_name}"] = sys.modules[f"{__name__}.{_new}"]

# New pickles name these functions by the package alone, so that no later move can break them.
_FUNCTIONS = check_pickle, no_workers, on_worker_start, profile_loader, replay_failure, stop_workers, worker_context
for _function in (*_FUNCTIONS, find_bad_items, shared_list):
    _function.__module__ = __name__

enable_mpfix()
