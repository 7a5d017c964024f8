"""A `shared_list` reads as its items do, everywhere, from one copy."""

import copy
import errno
import gc
import pickle
import random
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    ClassificationInterpretation,
    DataBlock,
    Datasets,
    ImageBlock,
    L,
    Learner,
    MSELossFlat,
    PILImageBW,
    RandomSplitter,
    TfmdLists,
    get_image_files,
    load_learner,
    parent_label,
)
from fastcore.basics import listify, tuplify
from torch.utils.data import DataLoader

from fastai_mpfix import PickleCheckCallback, PickleCheckError, profile_loader, shared_list
from fastai_mpfix.checks import summary
from fastai_mpfix.demo import small_cnn
from fastai_mpfix.loaders.views.view import view_of

from support import Items, assert_same, values

RECORDS = [{"file": Path(f"{i}.jpg"), "boxes": [[i, 1.5]]} for i in range(6)]
MASK = [True, False, True, False, False, True]


@pytest.mark.parametrize(
    "index",
    [0, -1, np.int64(2), torch.tensor(3), slice(None), slice(4, 0, -2), slice(9, 9), [], [5, 0, 0, -2], (1, 2), L(3, 1)]
    + [np.array([1, 4]), torch.tensor([2]), range(2), MASK, np.array(MASK), torch.tensor(MASK)],
    ids=repr,
)
def test_it_indexes_as_fastcore_s_list_does(index):
    shared = shared_list(iter(RECORDS))
    got, expected = shared[index], L(RECORDS)[index]
    assert got == (list(expected) if isinstance(expected, L) else expected)
    assert isinstance(got, dict) or got.data is shared.data


def outcome(action, *arguments):
    """What `action` gives, with any kind of list as a plain one, or the class of its error."""
    try:
        result = action(*arguments)
    except Exception as error:
        return type(error)
    return list(result) if isinstance(result, (L, type(shared_list([])))) else result


def random_reading(draw):
    """Something that a program does with a list, without changing it."""
    number, value, other = draw.randint(-9, 9), draw.randint(0, 3), draw.choices(range(4), k=draw.randint(0, 3))
    part = slice(*(draw.choice([None, draw.randint(-9, 9)]) for _ in range(3)))
    index = draw.choice([number, np.int64(number), np.uint8(value), torch.tensor(number), bool(value), part, 1.0, "0"])
    return draw.choice(
        [
            lambda items: items[index],
            lambda items: items[part][index],
            lambda items: (items + other, other + items, items + items, items * number, number * items),
            lambda items: items + tuple(other),
            lambda items: (items == other, items != other, items < other, other <= items, items == tuple(items)),
            lambda items: (value in items, items.count(value), len(items), bool(items)),
            lambda items: items.index(value, number),
            lambda items: (list(reversed(items)), sorted(items), [*items], items.copy(), copy.copy(items)),
            lambda items: (list(L(items)), listify(items), list(L(other) + items), tuplify(items)),
            lambda items: L(items)[other],
            lambda items: L(items, use_list=None)[draw_mask(len(items), number)],
            lambda items: list(L(items).map(str)),
            lambda items: (np.array(items).tolist(), torch.tensor(items).tolist(), pd.Series(items).tolist()),
            lambda items: random.Random(number).sample(items, min(len(items), 2)),
            lambda items: [hasattr(items, name) for name in ("iloc", "columns", "shape", "__array__")],
            hash,
        ]
    )


def draw_mask(length, seed):
    return random.Random(seed).choices([True, False], k=length)


@pytest.mark.parametrize("seed", range(5))
def test_it_reads_as_a_list_does(seed):
    draw = random.Random(seed)
    for turn in range(400):
        items = draw.choices(range(4), k=draw.randint(0, 8))
        reading = random_reading(draw)
        where = f"turn {turn}, line {getattr(reading, '__code__', reading)}, over {items}"
        assert outcome(reading, shared_list(items)) == outcome(reading, items), where


def test_bad_use_says_why():
    shared = shared_list(RECORDS)
    with pytest.raises(TypeError, match="read-only, since all workers read one copy"):
        shared[0] = 1
    with pytest.raises(IndexError):
        shared[6]
    with pytest.raises(PickleCheckError, match=r"items\[2\]\['lock'\]"):
        shared_list([1, 2, {"lock": threading.Lock()}])
    with pytest.raises(TypeError, match="to_dict"):
        shared_list(pd.DataFrame(RECORDS))
    with pytest.raises(ZeroDivisionError):
        shared_list(1 / i for i in (1, 0))
    assert shared == RECORDS and list(shared_list([])) == []


def test_it_pickles_as_its_values():
    shared = shared_list(RECORDS)
    assert type(pickle.loads(pickle.dumps(shared))) is list and pickle.loads(pickle.dumps(shared[1:])) == RECORDS[1:]
    assert b"mpfix" not in pickle.dumps(shared) and copy.deepcopy(shared) is shared


def test_rows_of_a_tensor_do_not_each_bring_the_whole():
    table = torch.arange(1e5).view(100, -1)
    shared = shared_list(table)
    assert shared.data.nbytes < 2 * table.nbytes and torch.equal(shared[7], table[7])


def mapping_of(array):
    "The inode of the shared memory under `array`."
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line.split()[4]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_map_the_one_copy_and_it_goes_with_the_list(method):
    shared = shared_list(bytes([i]) * 100_000 for i in range(100))[::-1]
    inode = mapping_of(shared.data)
    got = values(Items(lambda i, shared=shared: (shared[i][0], mapping_of(shared.data)), 2))
    assert inode != "0" and got == [(99, inode), (98, inode)]
    del shared
    gc.collect()
    assert f" {inode} " not in Path("/proc/self/maps").read_text()


def test_it_works_with_no_room_for_shared_memory(method, monkeypatch):
    def no_room(size):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("fastai_mpfix.jobs.large_data.Segment", no_room)
    shared = shared_list(bytes([i]) * 100_000 for i in range(100))
    assert values(Items(lambda i: shared[i][0], 3)) == [0, 1, 2]


def test_one_at_the_top_of_a_module_follows_the_program(spawn, helper):
    module = helper("""
        from fastai_mpfix import shared_list
        NAMES = shared_list("ab".split())
        def name(i): return NAMES[i]
    """)
    assert values(Items(module.name, 1)) == ["ab"]
    module.NAMES = shared_list(["cd"])
    assert values(Items(module.name, 1)) == ["cd"]


def test_fastai_keeps_it_and_gives_the_same_batches(method):
    def loaders(items):
        splits = RandomSplitter(seed=0)(items)
        return Datasets(items, [[len], [str.upper]], splits=splits).dataloaders(4, shuffle=False, num_workers=2)

    names = ["a" * i for i in range(1, 21)]
    shared, listed = loaders(shared_list(names)), loaders(names)
    for ours, theirs in zip(shared.loaders, listed.loaders):
        assert_same(list(theirs), list(ours))
        assert type(ours.items) is type(shared_list([])) and ours.items == theirs.items
        assert not isinstance(ours._DataLoader__idxs, list) and not isinstance(ours.dataset.splits[0], list)
    assert list(shared.dataset.overlapping_splits()) == []
    assert list(TfmdLists(shared_list("a b".split()), len)) == [
        1,
        1,
    ]


def test_a_whole_fastai_program(spawn, digits, tmp_path):
    block = DataBlock(
        (ImageBlock(PILImageBW), CategoryBlock),
        get_items=lambda path: shared_list(get_image_files(path).sorted()[::10]),
        get_y=parent_label,
    )
    dls = block.dataloaders(digits, bs=16, num_workers=2)
    dls.show_batch()
    learn = Learner(dls, small_cnn(), path=tmp_path, cbs=PickleCheckCallback(strict=True))
    learn.fit(1)
    interpretation = ClassificationInterpretation.from_learner(learn)
    interpretation.plot_top_losses(2)
    assert set(interpretation.top_losses(2, items=True)[2]) <= set(dls.valid.items)
    expected = learn.get_preds()[0]
    assert torch.allclose(learn.get_preds(dl=dls.test_dl(dls.valid.items))[0], expected)
    learn.export()
    assert b"shared_list" not in (tmp_path / "export.pkl").read_bytes()
    assert torch.allclose(load_learner(tmp_path / "export.pkl").predict(dls.valid.items[0])[2], expected[0], atol=1e-5)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(summary, "free_memory", lambda: 4_000_000)


def test_the_callback_warns_once_of_the_workers_copies_and_its_line_works(method, little_memory):
    def fit(items):
        block = DataBlock(get_x=lambda _: torch.ones(1), get_y=lambda _: torch.ones(1))
        dls = block.dataloaders(items, n=8, bs=4, num_workers=2)
        dls.valid.n = 4
        learn = Learner(dls, torch.nn.Linear(1, 1), MSELossFlat(), cbs=PickleCheckCallback(strict=True))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            learn.fit(1), learn.fit(1)
        return [str(each.message) for each in caught if "copies" in str(each.message)]

    names = [f"image_{i:08}.jpg" for i in range(60_000)]
    (text,) = fit(names)
    assert "2 workers' copies of `dls.train.items` take up to" in text and "items = shared_list(items)" in text
    assert fit(shared_list(names)) == [] and fit(names[:100]) == []


@pytest.mark.slow
def test_a_profile_gives_the_line_to_write(spawn, little_memory):
    photos = DataLoader(Items(abs, paths=[f"image_{i:08}.jpg" for i in range(50_000)]), num_workers=2)
    (note,) = [each for each in profile_loader(photos).notes if "copies" in each]
    assert 5 < float(note.split("up to ")[1].split(" MB")[0]) < 9
    exec(note.split("Write ")[1].split(" to keep")[0])
    assert summary.describe_copies(view_of(photos), "photos", 2) == []
