"""A batch is the program's own memory."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from fastai_mpfix.batches.buffers import Inbox, Outbox
from fastai_mpfix.core.memory.shared_memory import Segment

from support import Items, assert_same, posix_only, values

SIZES = pytest.mark.parametrize("size", [8, 5000, 100_000])  # In the pickle, copied from a buffer, and lent.


def test_collating_from_threads(method):
    def clips(i):
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as threads:
            made = list(threads.map(lambda j: default_collate([torch.full((1024,), j)] * 4), range(i, i + 32)))
        sys.setswitchinterval(0.005)
        return made

    for i, batch in enumerate(values(Items(clips, 40))):
        assert [clip.unique().tolist() for clip in batch] == [[j] for j in range(i, i + 32)]


def test_only_the_outbox_s_own_thread_gets_a_buffer():
    outbox = Outbox({})
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(outbox.allocate, 5000).result() is None and outbox.allocate(5000) is not None


@pytest.mark.parametrize(
    "first, second, buffers", [(10_000, 10_000, 1), (10_000, 2000, 1), (10_000, 1000, 2), (10_000, 15_000, 1)]
)
def test_when_a_buffer_is_used_again(first, second, buffers):
    outbox = Outbox({})
    outbox.allocate(first)
    assert outbox.allocate(second).size == second and len(outbox.buffers) == buffers


def test_a_buffer_that_no_job_needs_is_dropped():
    outbox, inbox = Outbox({}), Inbox()
    manifest, segments = outbox.post([np.ones(5000, np.uint8)])
    inbox.collect(manifest, [os.dup(each.handle) for each in segments if each.name is None])
    kept = []
    for _ in range(6):
        outbox.end_job()
        kept.append(len(outbox.buffers))
    assert kept == [1, 1, 1, 1, 0, 0]


@SIZES
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :3],
        lambda x: x.T,
        lambda x: x[1].expand(3, -1),
        lambda x: x.view(torch.uint8)[1:, 1:],
        torch.detach,
    ],
    ids=["columns", "transposed", "expanded", "bytes", "whole"],
)
def test_views_in_one_batch_share_memory(fork, size, view):
    def edited(workers):
        def collate(items):
            stacked = default_collate(items)
            return {"view": view(stacked), "all": stacked, "other": stacked.clone()}

        (batch,) = DataLoader([torch.ones(size)] * 2, 2, collate_fn=collate, num_workers=workers)
        batch["all"].mul_(3)
        return batch

    assert_same(edited(0), edited(1))


def test_rows_of_a_large_table_come_without_it(fork):
    table = torch.ones(2000, 1000)
    (batch,) = values(Items(lambda i: [table[0], table[-1], table[1:-1, 0], table[1:-1, 1]], 1))
    assert sum(each.untyped_storage().nbytes() for each in batch) == sum(each.nbytes for each in batch)


@SIZES
def test_a_kept_array_survives_a_move_to_shared_memory(method, size):
    kept = []
    for batch in DataLoader(Items(lambda i: torch.full((size,), float(i)), 20), 1, num_workers=1):
        kept.append(batch.numpy())
        batch.share_memory_()
        torch.full((size,), -1.0)  # It would take the old memory, if that were free.
    assert [np.unique(each).tolist() for each in kept] == [[i] for i in range(20)]


@posix_only
@SIZES
def test_an_array_is_writable_and_not_shared_with_a_later_fork(fork, size):
    (array,) = values(Items(lambda i: np.frombuffer(bytes(8 * size)), 1))
    array += 1
    child = multiprocessing.Process(target=array.fill, args=(7,))
    child.start()
    child.join(60)
    assert child.exitcode == 0 and (array == 1).all()


@SIZES
def test_bare_storages(method, size):
    def parts(_):
        tensor = torch.ones(size, dtype=torch.uint8)
        return tensor, tensor.untyped_storage(), torch.UntypedStorage(0)

    ((tensor, storage, empty),) = values(Items(parts, 1))
    tensor[0] = 5
    assert (storage.nbytes(), storage[0], storage[size - 1], empty.nbytes()) == (size, 5, 1, 0)


@SIZES
def test_a_default_device_in_the_worker_changes_nothing(method, size):
    def collate(items):
        with torch.device("meta"):
            return default_collate(items)

    rows = torch.ones(2, size)
    batches = iter(DataLoader(rows, 2, collate_fn=collate, num_workers=1))
    with torch.device("meta"):
        batch = next(batches)
    assert torch.equal(batch, rows)


def test_other_kinds_of_tensor_and_array(method):
    things = [
        torch.eye(2).to_sparse(),
        np.ones((2, 3), order="F"),
        np.arange(9)[::2],
        np.array([None, "a"]),
        np.array(3),
    ]
    sparse, *arrays = values(things)
    assert torch.equal(sparse.to_dense(), torch.eye(2)) and arrays[0].flags.f_contiguous
    assert_same(things[1:], arrays)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd")
def test_segments_stay_in_memory_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    segment = Segment(4096)
    assert os.readlink(f"/proc/self/fd/{segment.handle}").startswith(("/memfd:", "/dev/shm/"))


def test_an_expanded_or_overlapping_tensor_costs_only_its_storage(method):
    def item(i):
        return torch.ones(64, 64).tril().expand(8, 16, 64, 64), torch.arange(9000.0).unfold(0, 100, 1)[5:]

    for got in values(Items(item, 1)):
        assert all(map(torch.equal, got, item(0)))
        assert [each.untyped_storage().nbytes() for each in got] == [64 * 64 * 4, 8995 * 4]
