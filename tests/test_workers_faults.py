"""No hang and no lost batch; and after each fault, the next loop works."""

import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from fastai.data.load import DataLoader as FastaiLoader
from fastcore.basics import stop
from torch.utils.data import DataLoader

from fastai_mpfix import PickleCheckError, stop_workers
from fastai_mpfix.core import notices
from fastai_mpfix.jobs.state import start_hooks
from fastai_mpfix.workers.pool import pool

from support import Items, eventually, in_family, kept, open_files, posix_only, values

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def the_next_loop_works():
    yield
    assert values(range(4)) == [0, 1, 2, 3]


@pytest.fixture(params=["torch", "fastai"])
def load(request):
    def loader(make):
        if request.param == "torch":
            return DataLoader(Items(make), 2, num_workers=2, collate_fn=list)
        return FastaiLoader(Items(make), 2, num_workers=2, indexed=True, create_batch=list, retain=lambda res, b: res)

    return lambda make: list(loader(make))


def test_a_batch_that_cannot_be_pickled_names_the_field(method, load):
    with pytest.raises(PickleCheckError, match=r"batch\[0\]\['frames'\]"):
        load(lambda i: {"frames": (j for j in range(i))})


def test_a_batch_that_does_not_load(method):
    class Brittle:
        def __reduce__(self):
            return divmod, (1, 0)

    with pytest.raises(PickleCheckError, match="ZeroDivisionError"):
        values(Items(lambda i: Brittle()))


def test_an_exception_keeps_its_class_attributes_and_traceback(method, load):
    class Unusable(OSError):
        def __init__(self, index, reason):
            super().__init__(f"item {index}: {reason}")
            self.index, self.guard = index, threading.Lock()

    def broken_item(i):
        raise Unusable(i, "no audio")

    with pytest.raises(Unusable, match="(?m)^item 0: no audio$") as caught:
        load(broken_item)
    assert caught.value.index == 0 and "in broken_item" in str(caught.value.__cause__)


def test_a_torch_loop_can_go_on_after_a_bad_item(method):
    batches = iter(DataLoader(Items(lambda i: 6 // i, 3), None, num_workers=2))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6, 3]


def test_a_leaked_stop_iteration_ends_the_epoch_with_a_warning(method, load, monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    with pytest.warns(UserWarning, match="StopIteration.*test_workers_faults.py") as said:
        assert load(lambda i: next(iter(())) if i >= 4 else i) == [[0, 1], [2, 3]]
    assert [each.category for each in said].count(UserWarning) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_fastai_s_stop_ends_the_epoch_in_silence(method, load):
    assert load(lambda i: stop() if i >= 4 else i) == [[0, 1], [2, 3]]


def test_a_dataset_that_exits(method):
    with pytest.raises(RuntimeError, match="SystemExit"):
        values(Items(lambda i: sys.exit(3)))


@posix_only
def test_a_killed_worker_is_named_while_another_is_stuck(method):
    with pytest.raises(RuntimeError, match="exited unexpectedly.*SIGKILL"):
        values(Items(lambda i: os.kill(os.getpid(), signal.SIGKILL) if i else time.sleep(600)))


def test_persistent_workers_are_replaced_after_a_death(spawn, tmp_path):
    loader = DataLoader(
        Items(lambda i: i if (tmp_path / "ok").exists() else os._exit(7), 2),
        None,
        num_workers=1,
        persistent_workers=True,
    )
    with pytest.raises(RuntimeError, match="exit code 7"):
        list(loader)
    (tmp_path / "ok").touch()
    assert list(loader) == [0, 1]


def test_an_idle_worker_that_died_is_replaced(spawn):
    loader = kept(lambda i: os.getpid(), 8)
    (victim,) = set(loader)
    psutil.Process(victim).kill()
    assert eventually(lambda: victim not in [each.pid for each in pool.idle if each.is_alive()])
    assert victim not in set(loader)


def test_timeout_is_still_torch_s(fork):
    with pytest.raises(RuntimeError, match="timed out"):
        values(Items(lambda i: time.sleep(1), 2), timeout=0.2)


def test_abandoned_loops_do_not_pile_up(method):
    gc.collect()
    loader, errors = FastaiLoader(Items(lambda i: 1 // (i < 4)), 2, num_workers=2), []
    for _ in range(5):
        next(iter(loader))
        with pytest.raises(ZeroDivisionError) as caught:
            list(loader)
        errors.append(caught)
        # The pool's thread may just now have borrowed an earlier test's kept worker, to end it.
        assert not [worker for worker in pool.on_loan if not worker.is_kept]


def test_a_loop_left_in_a_cycle_gives_its_workers_to_the_next(spawn):
    loader, pids = kept(lambda i: os.getpid(), 8), set()
    for _ in range(3):
        cycle = [iter(loader)]
        cycle.append(cycle)
        pids.add(next(cycle[0]))
        del cycle
    gc.collect()  # The last loop must not stay open for the next test.
    assert len(pids) == 1


def test_loaders_side_by_side_and_in_threads(method):
    pairs = zip(DataLoader(range(6), None, num_workers=1), DataLoader(range(6, 12), None, num_workers=1))
    assert list(pairs) == [(i, i + 6) for i in range(6)]
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(list(DataLoader(range(9), None, num_workers=1)))) for _ in "ab"
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == [list(range(9))] * 2


def test_large_indices_and_large_batches_do_not_block_each_other(method):
    loader = DataLoader(range(1_000_000), 200_000, num_workers=1, collate_fn=lambda batch: list(map(str, batch)))
    assert sum(map(len, loader)) == 1_000_000


@pytest.mark.parametrize("keep", [lambda batch: batch, lambda batch: batch[1, 5:], lambda batch: batch.numpy()[1]])
def test_a_kept_batch_is_never_overwritten(method, keep):
    loader = DataLoader(Items(lambda i: torch.full((100_000,), float(i // 2)), 80), 2, num_workers=2)
    parts = [(i, keep(batch)) for _ in range(2) for i, batch in enumerate(loader) if i % 3 == 0]
    assert all((part == i).all() for i, part in parts)


def test_a_batch_that_the_worker_keeps_is_not_overwritten(method):
    earlier = []

    def with_the_first(items):
        earlier.append(torch.utils.data.default_collate(items))
        return earlier[-1], earlier[0]

    loader = DataLoader(Items(lambda i: np.full(100_000, i), 50), 1, num_workers=1, collate_fn=with_the_first)
    assert [(int(now[0, -1]), int(first.sum())) for now, first in loader] == [(i, 0) for i in range(50)]


def test_descriptors_and_processes_stay_flat(method):
    stop_workers()  # One that an earlier test left importing would be counted, with whichever file it had open.
    loader = DataLoader(Items(lambda i: torch.ones(100_000), 4, table=np.zeros(50_000)), 2, num_workers=2)

    def held_after(epochs):
        for _ in range(epochs):
            assert len(list(loader)) == 2
        counts = in_family(open_files)
        return len(counts), sum(counts)

    (processes, descriptors), later = held_after(3), held_after(15)
    assert later[0] <= processes and later[1] <= descriptors


def test_the_error_of_a_worker_that_exits_before_its_first_index(fork, monkeypatch):
    monkeypatch.setattr(start_hooks, "hooks", {"failing": lambda: 1 / 0})
    of_earlier_tests = set(pool.on_loan)

    def after_the_worker_has_gone():
        assert eventually(lambda: not any(worker.is_alive() for worker in set(pool.on_loan) - of_earlier_tests))
        yield from range(4)

    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), None, sampler=after_the_worker_has_gone(), num_workers=1))
