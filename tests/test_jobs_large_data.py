"""Large data is held once, and nothing piles up. These count segments, descriptors and objects; they time nothing."""

import gc
import os
import random
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from fastai_mpfix import check_pickle
from fastai_mpfix.jobs.large_data import large_data
from fastai_mpfix.loaders.items import search
from fastai_mpfix.loaders.items.draws import find_generators
from fastai_mpfix.loaders.loop.indices import dump_indices

from support import Items, in_family, kept, open_files, posix_only, values

MB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def nothing_from_earlier_tests():
    gc.collect()
    large_data.clear()


def shared_bytes():
    """The size of all the segments that this process and its children have mapped."""
    sizes = {}
    for maps in in_family(lambda process: Path(f"/proc/{process.pid}/maps").read_text()):
        for line in maps.splitlines():
            if "memfd:fastai_mpfix" in line:
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                sizes[line.split()[4]] = end - start
    return sum(sizes.values())


def descriptors():
    return sum(in_family(open_files))


def test_a_check_moves_nothing(spawn):
    table = torch.ones(4, 3 * MB)
    address = table.data_ptr()
    assert check_pickle(DataLoader(TensorDataset(table[:, :8]), num_workers=1)).ok and table.data_ptr() == address


@linux_only
def test_a_large_array_s_copy_ends_with_the_loop(spawn):
    values(range(2))
    before, table = shared_bytes(), np.ones(14 * MB, np.uint8)
    assert values(Items(lambda i: int(table[-1]), 2)) == [1, 1] and shared_bytes() <= before


@pytest.mark.parametrize("size", [8, 100_000])
def test_persistent_workers_share_the_dataset_s_tensors(spawn, size):
    labels = torch.zeros(size)
    loader, seen = DataLoader(TensorDataset(labels), size, num_workers=1, persistent_workers=True), []
    for epoch in range(3):
        labels.fill_(epoch)
        seen += [int(batch[-1]) for (batch,) in loader]
    assert seen == [0, 1, 2]


@linux_only
def test_300_epochs_that_edit_and_add_data(spawn):
    loader, held = kept(None, 2), []
    dataset = loader.dataset
    dataset.table, dataset.extras = np.zeros(MB // 2), []
    dataset.make = lambda i: (dataset.table[0], len(dataset.extras), torch.ones(100_000), os.getpid())
    for epoch in range(300):
        dataset.table[0] = epoch
        dataset.extras = [*dataset.extras[-19:], np.zeros(20_000)]
        ((level, _, _, pid), _) = loader
        assert level == epoch
        if epoch in (40, 299):
            held.append((pid, shared_bytes(), descriptors(), psutil.Process(pid).memory_info().rss))
    (pid, shared, count, memory), later = held
    assert later[0] == pid and later[1] <= shared + MB and later[2] <= count and later[3] <= memory + 8 * MB


@linux_only
def test_16_loaders_made_and_dropped(method):
    def use_one():
        table, names, text = np.ones(MB), tuple(map(str, range(20_000))), b"x" * 4 * MB

        class Rows(Items):
            def __getitem__(self, i):
                return torch.full((100_000,), table[i] + len(names) + len(text)), psutil.Process().memory_info().rss

        return max(memory for _, memory in values(Rows(None, 2)))

    held = []
    for _ in range(16):
        memory = use_one()
        gc.collect()
        held.append((shared_bytes(), descriptors(), memory))
    (shared, count, memory), later = held[7], held[-1]
    assert later[0] <= shared and later[1] <= count and later[2] <= memory + 24 * MB
    assert len(large_data.snapshots) <= 1


def test_a_job_s_segments_are_kept_until_it_is_loaded(spawn):
    """On Windows, a segment that the parent drops before the worker maps it reads as zeros."""
    dataset = Items(None, 1, table=np.ones(50_000))
    dataset.make = lambda i: dataset.table.sum()
    batches = iter(DataLoader(dataset, None, num_workers=1))
    del dataset.table
    large_data.clear()
    assert batches._workers[0].worker._job_segments and list(batches) == [50_000]


@pytest.mark.parametrize(
    "index", [lambda order: order[5], lambda order: order[5:37], lambda order: {"row": order[::90_000]}]
)
def test_a_tensor_index_goes_without_its_storage(index):
    assert len(dump_indices((0, [index(torch.arange(1_000_000))]), is_forked=False)) < 1000


def test_tensor_indices_arrive_as_tensors(method):
    order = torch.randperm(50_000)[:8]
    got = values(Items(lambda i: (i.dtype, i.shape, int(i))), sampler=SubsetRandomSampler(order))
    assert sorted(got) == sorted((torch.int64, (), int(i)) for i in order)


def nested(*lengths):
    return [nested(*lengths[1:]) for _ in range(lengths[0])] if lengths else {"box": [1.0]}


def tree(depth):
    return Items(None, left=tree(depth - 1), right=tree(depth - 1)) if depth else None


@pytest.mark.parametrize("data", [lambda: nested(400, 400), lambda: nested(*[7] * 6), lambda: tree(16)])
def test_the_search_leaves_most_of_a_dataset_untouched(data, monkeypatch):
    generator = random.Random()
    steps = Items(
        None, transforms=[0, Items(None, transforms=[*map(list, "abcde"), Items(None, rng=generator), [], []])]
    )
    opened, parts_of = [], search._parts_of
    monkeypatch.setattr(search, "_parts_of", lambda obj: opened.append(obj) or parts_of(obj))
    assert find_generators([Items(None, data=data(), steps=steps)]) == [generator] and len(opened) <= 11_000


def test_one_generator_among_many_plain_items_is_found():
    items = [{"id": [i]} for i in range(1000)]
    items[777]["rng"] = random.Random()
    assert find_generators([items]) == [items[777]["rng"]]


@posix_only
def test_persistent_workers_share_more_tensors_than_there_are_descriptors_for(spawn, monkeypatch):
    monkeypatch.setattr("fastai_mpfix.jobs.job_pickler.descriptor_limit", lambda: 8)
    labels, before = [torch.zeros(()) for _ in range(30)], psutil.Process().num_fds()
    loader = DataLoader(labels, 30, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        for label in labels:
            label.fill_(epoch)
        assert next(iter(loader)).tolist() == [epoch] * 30
    assert psutil.Process().num_fds() - before < 30
