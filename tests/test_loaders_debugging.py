"""A failure in a worker names its item, can be replayed, and never waits in silence."""

import ctypes
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from fastai.data.core import Datasets, TfmdDL, TfmdLists
from fasttransform import Transform
from torch.utils import data

from fastai_mpfix import disable_mpfix, enable_mpfix, no_workers, replay_failure
from fastai_mpfix.loaders.debugging import replay, whereabouts
from fastai_mpfix.workers.watching.progress import Progress

from support import METHODS, Items, eventually, is_running, posix_only, values

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def failure_of(loader, kind=Exception):
    with pytest.raises(kind) as caught:
        list(loader)
    return "".join(traceback.format_exception(caught.value))


def bad_at(bad):
    return lambda i: 1 // (int(i) != bad)


@pytest.mark.parametrize(
    "dataset, options, words",
    [
        (Items(bad_at(5)), {"batch_size": 4}, "while loading item 5."),
        (Items(bad_at(5)), {"batch_size": None}, "while loading item 5."),
        (Items(bad_at(5)), {"batch_size": 2, "sampler": torch.arange(8)}, "while loading item 5."),
        (Items(bad_at(5)), {"batch_size": 2, "sampler": ["4", "5"]}, "while loading item 5."),
        (data.Subset(Items(bad_at(5)), [7, 5]), {"batch_size": 2}, "item 1 (item 5 of the dataset under the Subset)"),
        (Items(lambda i: torch.ones(1 + i // 7)), {"batch_size": 2}, "collating batch 3: item 6, item 7."),
        (Items(None, __getitems__=lambda indices: 1 / 0), {"batch_size": 2}, "loading batch 0: item 0, item 1."),
        (Items(abs), {"worker_init_fn": lambda _: 1 / 0}, "Caught in DataLoader worker process 0.\n"),
    ],
)
def test_a_torch_loader_names_the_item(method, dataset, options, words):
    assert words in failure_of(data.DataLoader(dataset, num_workers=2, **options))


class Decode(Transform):
    def encodes(self, name: str):
        if "cut" in name:
            raise OSError("image file is truncated")
        return torch.ones(len(name))


def test_a_fastai_loader_names_the_item_and_the_transform(method):
    names = TfmdLists(["a.png", "b.png", "c.png", "cut.png"], [Decode()])
    with pytest.raises(OSError) as caught:
        list(TfmdDL(names, bs=2, num_workers=2))
    assert caught.value.args == ("image file is truncated",)
    assert "while loading item 3 (cut.png), in the transform Decode." in str(caught.value.__cause__)
    frame = pd.DataFrame({"name": ["a.png", "x" * 999 + "cut.png"], "label": ["cat", "dog"]})
    text = failure_of(TfmdDL(Datasets(frame, [[lambda row: row["name"], Decode()]]), bs=2, num_workers=1))
    assert "the row with the index 1 (name=xx" in text and "cut.png, label=dog)" in text and "x" * 200 not in text
    text = failure_of(TfmdDL(TfmdLists(["a.png", "long.png"], [Decode()]), bs=2, num_workers=1))
    assert "collating batch 0: item 0 (a.png), item 1 (long.png)" in text


@pytest.mark.parametrize("make", [data.DataLoader, TfmdDL])
def test_a_crash_names_the_item_and_is_not_replayed(method, make, capsys):
    text = failure_of(make(Items(lambda i: os._exit(9) if i == 6 else i), 4, num_workers=2), RuntimeError)
    assert "It was loading item 6." in text and ("forkserver" in text) == (method == "fork")
    assert replay_failure() is None and "could end this process too" in capsys.readouterr().out


@pytest.mark.parametrize("make", [data.DataLoader, TfmdDL])
def test_a_replay_raises_here_with_the_worker_s_draws(method, make):
    def item(i):
        if i == 5:
            raise ValueError(random.random(), os.getpid())
        return i

    enable_mpfix(same_batches=True)
    try:
        with pytest.raises(ValueError) as there:
            list(make(Items(item), 2, True, num_workers=2))
    finally:
        enable_mpfix()
    before = random.getstate()
    with pytest.raises(ValueError) as here:
        replay_failure()
    assert there.value.__notes__[0].count("replay_failure()") == 1 and random.getstate() == before
    assert here.value.args == (there.value.args[0], os.getpid()) and here.traceback[-1].name == "item"


@pytest.mark.parametrize("make", [data.DataLoader, TfmdDL])
def test_a_batch_that_loads_here_is_returned(method, make, capsys):
    failure_of(make(Items(lambda i: 1 / 0 if data.get_worker_info() and i == 4 else i), 3, num_workers=1))
    assert replay_failure().tolist() == [3, 4, 5] and "workers' alone" in capsys.readouterr().out


def test_a_dropped_dataset_is_not_kept_for_long(method, monkeypatch, capsys):
    monkeypatch.setattr(replay, "_HELD_SECONDS", 0.5)
    dataset = Items(bad_at(0))
    failure_of(data.DataLoader(dataset, num_workers=1))
    dataset = weakref.ref(dataset)
    assert eventually(lambda: gc.collect() >= 0 and dataset() is None)
    assert replay_failure() is None and "no longer exists" in capsys.readouterr().out


def test_no_workers(method):
    items = Items(lambda i: (i, os.getpid()))
    persistent = data.DataLoader(items, 2, num_workers=2, persistent_workers=True, timeout=60)
    resized = TfmdDL(items, 2, num_workers=1)
    resized.num_workers = 2

    def makers(loader):
        indices, pids = (torch.cat(column).tolist() for column in zip(*loader))
        assert indices == list(range(8))
        return set(pids)

    before = makers(persistent)
    with pytest.raises(KeyError), no_workers():
        with no_workers():
            assert makers(resized) == {os.getpid()}
        assert makers(persistent) == makers(TfmdDL(items, 2, num_workers=2, timeout=60)) == {os.getpid()}
        raise KeyError
    assert makers(persistent) == before and len(makers(resized) - {os.getpid()}) == 2 and persistent.timeout == 60
    disable_mpfix()
    try:
        with pytest.raises(RuntimeError, match="enable_mpfix"), no_workers():
            pass
    finally:
        enable_mpfix()


def test_two_threads_inside_no_workers_leave_the_count_as_it_was():
    has_begun, may_end = threading.Semaphore(0), {"a": threading.Event(), "b": threading.Event()}

    def load(i):
        if i == 1:
            has_begun.release()
            may_end[threading.current_thread().name].wait(30)
        return i

    dl = TfmdDL(Items(load, 2), bs=1, num_workers=2, timeout=60, device="cpu")
    with no_workers():
        loops = {name: iter(dl) for name in may_end}
        assert [int(next(loop)) for loop in loops.values()] == [0, 0]
        threads = [threading.Thread(target=list, args=(loop,), name=name) for name, loop in loops.items()]
        for thread in threads:
            thread.start()
            assert has_begun.acquire(timeout=30)
        for thread in threads:  # The first to begin its batch is the first to end it.
            may_end[thread.name].set()
            thread.join()
    assert (dl.fake_l.num_workers, dl.fake_l.timeout) == (2, 60)


def a_slow_item(i):
    time.sleep(3.5 * (i == 3))
    return i


def test_a_stall_warns_once_and_is_no_error(method, monkeypatch):
    monkeypatch.setattr(whereabouts, "STALL_SECONDS", 1.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert values(Items(a_slow_item)) == list(range(8))
    (message,) = [str(each.message) for each in caught if "DataLoader worker" in str(each.message)]
    assert "loading item 3" in message and "time.sleep(3.5" in message


def holds_the_interpreter_s_lock(i):
    ctypes.PyDLL(None).sleep(4)


@pytest.mark.parametrize("item", [a_slow_item, pytest.param(holds_the_interpreter_s_lock, marks=posix_only)])
def test_a_timeout_has_the_item_and_the_stack(spawn, item):
    text = failure_of(data.DataLoader(Items(item), sampler=[3], num_workers=1, timeout=0.5), RuntimeError)
    assert "DataLoader timed out after 0.5 seconds" in text and "loading item 3" in text and item.__name__ in text


@posix_only
def test_a_stack_from_the_signal_is_not_replaced_by_a_later_one(spawn, monkeypatch):
    def slowly(progress, seconds):
        if wait_for_stack(progress, seconds):
            time.sleep(0.5)  # The signal has ended the item's sleep, so the worker now gets to the first request.
        return wait_for_stack(progress, 0)

    wait_for_stack = Progress.wait_for_stack
    monkeypatch.setattr(Progress, "wait_for_stack", slowly)
    loader = data.DataLoader(Items(holds_the_interpreter_s_lock), sampler=[3], num_workers=1, timeout=0.5)
    text = failure_of(loader, RuntimeError)
    stack = text.rpartition("It is at:\n")[2]
    assert stack.startswith(("Thread", "Current thread")) and "in holds_the_interpreter_s_lock" in stack


@linux_only
@pytest.mark.timeout(60)
def test_a_deadlock_after_fork_raises_with_the_fix(fork):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(time.sleep, 0).result()
        time.sleep(0.2)  # So that the pool counts its thread as idle, and starts no other.

        def ask_the_pool(i):
            return threads.submit(abs, i).result()

        text = failure_of(data.DataLoader(Items(ask_the_pool), num_workers=1), RuntimeError)
    assert "loading item 0" in text and "ask_the_pool" in text and 'multiprocessing_context="forkserver"' in text


@linux_only
def test_a_long_wait_that_can_end_is_no_deadlock(fork, monkeypatch):
    def wait(i):
        done = threading.Event()
        if i:
            signal.signal(signal.SIGALRM, lambda *_: done.set())
            signal.alarm(3)
        else:
            threading.Timer(3, done.set).start()
        return done.wait()

    monkeypatch.setattr(whereabouts, "_SUSPECT_SECONDS", 0)
    assert values(Items(wait, 2)) == [True, True]


def start_a_sleeper(daemon=False):
    child = multiprocessing.get_context(METHODS[0]).Process(target=time.sleep, args=(600,), daemon=daemon)
    child.start()
    return child.pid


def test_an_item_s_daemonic_child_ends_with_its_worker(method):
    (pid,) = data.DataLoader(Items(lambda i: start_a_sleeper(daemon=True), 1), None, num_workers=1)
    assert eventually(lambda: not is_running(pid), 5)


def test_an_item_s_child_process_ends_with_a_crashed_worker(method):
    batches = iter(data.DataLoader(Items(lambda i: start_a_sleeper(), 1), None, num_workers=1))
    pid = next(batches)
    batches._workers[0].kill()
    del batches
    assert eventually(lambda: not is_running(pid), 5)
