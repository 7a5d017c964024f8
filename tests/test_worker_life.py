"""A warm worker is reused only if it is clean."""

import atexit
import concurrent.futures
import functools
import gc
import logging
import logging.handlers
import mimetypes
import multiprocessing
import os
import queue
import signal
import socket
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import tqdm
from torch.utils.data import DataLoader

from fastai_mpfix import enable_mpfix, profile_loader, stop_workers, worker_context
from fastai_mpfix.checks.profiler import profiling
from fastai_mpfix.workers.pool import pool

from support import METHODS, Items, is_running, run_script

pytestmark = [pytest.mark.timeout(200), pytest.mark.usefixtures("spawn")]


def once(action):
    """The worker's process id, and what `action` gives there."""
    ((pid, result),) = DataLoader([0], None, num_workers=1, collate_fn=lambda _: (os.getpid(), action()))
    return pid, result


def keep(obj):
    """Hold `obj` where no clean-up looks, as a library's cache would."""
    vars(sys).setdefault("kept_by_a_library", []).append(obj)


def listen_to_a_queue():
    logging.handlers.QueueListener(queue.Queue()).start()


LEFTOVERS = {
    "a thread": lambda path: threading.Thread(target=lambda: time.sleep(600), daemon=True).start(),
    "a thread with no code of the user's": lambda path: threading.Thread(
        target=time.sleep, args=(600,), daemon=True
    ).start(),
    "a listener": lambda path: listen_to_a_queue(),
    "a file": lambda path: keep(open(path, "w")),
    "a descriptor": lambda path: os.open(path, os.O_CREAT),
    "the dataset": lambda path: keep(torch.utils.data.get_worker_info().dataset),
}
if os.name == "posix":
    LEFTOVERS |= {"a socket": lambda path: keep(socket.socket()), "a priority": lambda path: os.nice(1)}


@pytest.mark.parametrize("kind", LEFTOVERS)
def test_a_worker_with_a_leftover_has_ended_when_the_loop_does(kind, tmp_path):
    def leave(_):
        LEFTOVERS[kind](tmp_path / "left")
        return os.getpid()

    (pid,) = DataLoader(Items(leave, 1), None, num_workers=1)
    assert not is_running(pid)
    successors = {worker.pid for worker in pool.idle}
    assert once(int)[0] in successors


def test_shared_memory_that_a_library_keeps():
    table = np.zeros(100_000)
    assert not is_running(once(lambda: keep(table))[0])


def test_an_exit_handler_runs_before_the_loop_ends(spawn, spawn, tmp_path):
    once(lambda: atexit.register(lambda: (tmp_path / "first").touch()) and None)
    once(lambda: multiprocessing.util.Finalize(None, lambda: (tmp_path / "second").touch(), exitpriority=1) and None)
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_log_handlers_are_closed_and_the_worker_is_kept(tmp_path):
    def log_to(name):
        logger = logging.getLogger("readings")
        was_enabled = logger.isEnabledFor(logging.DEBUG)
        logger.addHandler(logging.FileHandler(tmp_path / name))
        logger.setLevel(logging.DEBUG)
        logger.debug("item")
        return was_enabled

    results = {once(functools.partial(log_to, name)) for name in ("train", "valid", "train")}
    assert [was_enabled for _, was_enabled in results] == [False]
    assert [(tmp_path / name).read_text().count("item") for name in ("train", "valid")] == [2, 1]


CHANGES = {
    # On Windows a job has a `stdout` of its own, which goes with it, and the umask has only the owner's bits.
    "a stream": lambda: setattr(sys, "stdin" if os.name == "nt" else "stdout", open(os.devnull, "w")),
    "a signal": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "the timeout": lambda: socket.setdefaulttimeout(3),
    "the umask": lambda: os.umask(0o200 if os.name == "nt" else 0o27),
    "the device": lambda: torch.set_default_device("meta"),
    "a function": lambda: setattr(textwrap, "dedent", lambda text: text),
    "inter-op threads": lambda: torch.set_num_interop_threads(torch.get_num_interop_threads() + 1),
}
if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1:
    CHANGES["the affinity"] = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.parametrize("kind", CHANGES)
def test_a_job_that_changes_its_process_retires_it(kind):
    change = CHANGES[kind]
    assert not is_running(once(lambda: change() and None)[0])


def test_a_worker_init_fn_that_changes_a_library_retires_its_worker_and_one_that_seeds_does_not():
    def register(_):
        mimetypes.add_type("image/scan", ".scan-of-one-loader")

    def seed(worker):
        np.random.seed(worker)

    def run(set_up):
        items = Items(lambda i: (os.getpid(), mimetypes.guess_type("a.scan-of-one-loader")[0]), 1)
        return tuple(*DataLoader(items, None, num_workers=1, worker_init_fn=set_up))

    (first, kind), later = run(register), {run(seed), run(seed)}
    assert kind == "image/scan" and not is_running(first) and [kind for _, kind in later] == [None]


def test_set_up_behind_a_dataset_s_flag_runs_once_in_each_process():
    class Scans(Items):
        is_ready = False

        def __getitem__(self, i):
            if not self.is_ready:
                mimetypes.add_type("image/scan", f".scan{len(mimetypes.types_map)}")
                self.is_ready = True
            return len([name for name in mimetypes.types_map if name.startswith(".scan")])

    loader = DataLoader(Scans(None, 2), None, num_workers=1)
    assert list(loader) == list(loader) == [1, 1]


LAZY = """
import logging, threading, time
try: import fcntl
except ImportError: fcntl = None
try: import an_optional_dependency
except ImportError as error: REASON = error
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
logging.getLogger("at_import").addHandler(logging.NullHandler())
SOURCE, store = open(__file__), None
class Cache: file = None
def item():
    global store
    was_new = store is None and Cache.file is None
    store, Cache.file = open(__file__ + ".lock", "w"), open(__file__)
    if fcntl: fcntl.flock(store, fcntl.LOCK_EX)
    return was_new, len(logging.getLogger("at_import").handlers), SOURCE.closed
"""


def test_a_module_s_late_handles_end_with_their_worker_and_its_import_s_are_kept(tmp_path, monkeypatch):
    (tmp_path / "late_handles.py").write_text(LAZY)
    monkeypatch.syspath_prepend(tmp_path)
    imported = {once(lambda: __import__("late_handles").SOURCE.closed) for _ in range(2)}
    assert [is_closed for _, is_closed in imported] == [False] * (1 if sys.platform == "linux" else 2)
    results = [once(lambda: __import__("late_handles").item()) for _ in range(2)]
    assert [(is_running(pid), result) for pid, result in results] == [(False, (True, 1, False))] * 2
    stop_workers()


def test_a_changed_setting_that_a_later_import_names_too_costs_no_restart(helper, tmp_path):
    first = helper("SIZES = [1]")
    (tmp_path / "later_import.py").write_text(f"from {first.__name__} import SIZES")
    first.SIZES.append(2)
    results = {once(lambda: (*first.SIZES, *__import__("later_import").SIZES)) for _ in range(2)}
    assert [sizes for _, sizes in results] == [(1, 2, 1, 2)]
    stop_workers()


def test_a_library_s_idle_thread_costs_no_restart():
    def use_libraries():
        list(tqdm.tqdm(range(2), file=open(os.devnull, "w")))
        if "shared_executor" not in vars(sys):
            sys.shared_executor = concurrent.futures.ThreadPoolExecutor(1)
        sys.shared_executor.submit(int).result()
        return threading.active_count()

    results = {once(use_libraries) for _ in range(4)}
    assert len(results) == 1 and results.pop()[1] >= 4
    stop_workers()


def test_a_dataset_s_own_executor_and_shared_objects_cost_no_restart():
    context = worker_context()
    count, messages = context.Value("i"), context.Queue()

    def work(_):
        dataset.threads = concurrent.futures.ThreadPoolExecutor(2)
        count.value += dataset.threads.submit(len, "a").result()
        messages.put(os.getpid())
        return psutil.Process().num_threads()

    dataset = Items(work, 1)
    for _ in range(4):
        list(DataLoader(dataset, None, num_workers=1))
    assert len({messages.get(timeout=30) for _ in range(4)}) == 1 and count.value == 4


def test_a_class_does_not_reach_the_next_job():
    class Base:
        pass

    def subclasses_with(name):
        cls = type(name, (Base,), {})
        return once(lambda: cls and [each.__name__ for each in Base.__subclasses__()])[1]

    assert [subclasses_with(name) for name in "AB"] == [["A"], ["B"]]


@pytest.mark.parametrize("reuse", [True, False])
def test_all_that_a_worker_put_on_a_queue_arrives(reuse):
    messages, got = worker_context().Queue(), []

    def read_slowly():
        for _ in range(100):
            got.append(messages.get(timeout=60))
            time.sleep(0.01)

    def put(i):
        messages.put(bytes(4000))
        return i

    reader = threading.Thread(target=read_slowly)
    reader.start()
    enable_mpfix(reuse_workers=reuse)
    try:
        list(DataLoader(Items(put, 100), 50, num_workers=1))
    finally:
        enable_mpfix()
    reader.join()
    messages.put("still works")
    assert len(got) == 100 and messages.get(timeout=30) == "still works"


def test_an_idle_worker_is_no_active_child_and_the_pool_has_no_thread_to_join():
    gc.collect()
    threads, batches = set(threading.enumerate()), iter(DataLoader(range(9), None, num_workers=1))
    (pid,) = [worker.pid for worker in batches._workers]
    assert pid in [child.pid for child in multiprocessing.active_children()]
    list(batches)
    assert is_running(pid) and pid not in [child.pid for child in multiprocessing.active_children()]
    assert set(threading.enumerate()) <= threads


def test_a_replayed_script_cleans_up_after_itself(tmp_path):
    code = """
        import os, tempfile, torch, fastai_mpfix
        class Scratch:
            def __init__(self): self.path = tempfile.mkdtemp(dir=os.getcwd())
            def __del__(self, remove=os.rmdir): remove(self.path)
        SCRATCH = Scratch()
        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=lambda i: SCRATCH.path)
            list(torch.utils.data.DataLoader([0], None, **options))
            print(os.path.isdir(SCRATCH.path))
    """
    assert run_script(tmp_path, code).strip() == "True" and os.listdir(tmp_path) == ["program.py"]


@pytest.mark.skipif("forkserver" not in METHODS, reason="seven spawned workers take too long")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_small_loader_ends_none_of_a_large_one_s_workers():
    def processes(count):
        return set(DataLoader(Items(lambda i: os.getpid(), count), None, num_workers=count))

    assert len(processes(7) | processes(2) | processes(7)) == 7
    stop_workers()


@pytest.mark.skipif("forkserver" not in METHODS, reason="needs a fork server")
def test_the_fork_server_outlasts_workers_that_are_not_reused():
    enable_mpfix(reuse_workers=False)
    try:
        server = once(os.getppid)[1]
        time.sleep(1.5)
        assert once(os.getppid)[1] == server
    finally:
        enable_mpfix()
    stop_workers()
    assert not is_running(server)


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_no_idle_worker_keeps_a_lock_that_its_import_took(helper):
    module = helper("import fcntl\nFILE = open(__file__)\nfcntl.flock(FILE, fcntl.LOCK_SH)\ndef item(): return 1")
    once(module.item)
    module.fcntl.flock(module.FILE, module.fcntl.LOCK_EX | module.fcntl.LOCK_NB)
    module.FILE.close()


def test_a_profile_says_why_workers_are_retired(helper, monkeypatch):
    monkeypatch.setattr(profiling, "_COUNT_SECONDS", 0.1)
    module = helper("SEEN = []\ndef item(i): return SEEN.append(i) or i")
    profile = profile_loader(DataLoader(Items(module.item), 2, num_workers=1))
    assert any("retired" in note and f"`{module.__name__}.SEEN`" in note for note in profile.notes), profile
