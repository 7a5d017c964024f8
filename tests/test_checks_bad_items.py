"""One scan names every bad item, and changes nothing."""

import _thread
import os
import random
import shutil
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import TabularDataLoaders
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    Learner,
    Resize,
    SkipItemException,
    TfmdDL,
    parent_label,
)
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fastai_mpfix import PickleCheckError, find_bad_items

from support import Items, eventually


def test_one_call_names_all_four_among_two_thousand_images(method, tmp_path):
    files = [tmp_path / ("cat", "dog")[i % 2] / f"{i}.jpg" for i in range(2000)]
    files[1900] = tmp_path / "ferret" / "1900.jpg"
    Image.fromarray(np.random.randint(0, 255, (32, 32, 3), "uint8")).save(tmp_path / "photo.jpg")
    for file in files:
        file.parent.mkdir(exist_ok=True)
        shutil.copy(tmp_path / "photo.jpg", file)
    block = DataBlock((ImageBlock, CategoryBlock(["cat", "dog"])), get_y=parent_label, item_tfms=Resize(8))
    block.splitter = lambda _: (range(1500), range(1500, 2000))
    dls = block.dataloaders(files, num_workers=2)
    files[7].write_bytes(files[7].read_bytes()[:-100])
    files[8].write_bytes(b"")
    files[1600].write_text("not a photo")
    found = Learner(dls, torch.nn.Identity()).find_bad_items() if method == "fork" else dls.find_bad_items()
    assert found.items == [files[i] for i in (7, 8, 1600, 1900)] and found.checked == 2000
    headline, truncated, unreadable, label = str(found).split("\n\n")
    assert "4 of 2,000" in headline and "truncated" in truncated and "7.jpg" in truncated
    assert "8.jpg" in unreadable and "dls.valid: item 100" in unreadable and "ferret" in label and "Categorize" in label


def mixed(i):
    if i == 3:
        raise ValueError("<b>no</b> audio")
    return {"wave": torch.full((2, 5 + (i in (9, 40))), {12: np.nan, 13: np.inf}.get(i, 1.0)), "rate": i}


@pytest.mark.parametrize("make", [DataLoader, TfmdDL])
@pytest.mark.parametrize("workers", [0, 2])
def test_errors_shapes_and_numbers(method, make, workers):
    found = find_bad_items(make(Items(mixed, 41), 8, True, num_workers=workers, drop_last=True))
    assert found.items == [3, 9, 12, 13, 40]
    assert "its shape is (2, 6), which cannot be collated with the usual (2, 5)" in found.causes[-1]
    assert found.causes[2] == "it holds NaN or infinity" and "&lt;b&gt;no" in found._repr_html_()


@pytest.mark.parametrize("make", [DataLoader, TfmdDL])
def test_an_item_that_kills_its_worker_is_named_and_the_scan_goes_on(spawn, make):
    items = Items(lambda i: os._exit(7) if i in (5, 6, 16) else 1 // (i != 11), 17)
    found = find_bad_items(make(items, 4, num_workers=2))
    assert found.items == [5, 6, 11, 16] and found.checked == 17
    assert found.causes[0].startswith("it kills its worker: it ended with exit code 7")


def test_shapes_that_the_collation_takes_are_not_bad(spawn):
    items = Items(lambda i: torch.ones(1 + i % 7 + (i == 20) * 30, 2 + (i == 5)), 21)
    assert find_bad_items(DataLoader(items, 4, num_workers=2, collate_fn=pad_sequence)).items == [5]
    assert find_bad_items(DataLoader(items, 1, num_workers=2)).items == []


def test_a_skipped_item_is_not_bad_and_a_worker_is_set_up(method):
    def item(i):
        if i == 2:
            raise SkipItemException
        return i

    assert find_bad_items(TfmdDL(Items(item), 4, num_workers=2)).items == []
    items = Items(lambda i: get_worker_info().dataset.scale)
    loader = DataLoader(
        items, 2, num_workers=2, worker_init_fn=lambda _: vars(get_worker_info().dataset).update(scale=2)
    )
    assert find_bad_items(loader).items == []


def test_a_table_s_rows(spawn):
    frame = pd.DataFrame({"age": [1.0, 2.0, np.nan, 4.0] * 2, "y": 1.0}, index=list("abcdefgh"))
    dls = TabularDataLoaders.from_df(frame, cont_names="age", y_names="y", valid_idx=[6, 7], bs=2, num_workers=1)
    found = dls.find_bad_items()
    assert [row.name for row in found.items] == ["c", "g"] and "the row with the index c" in str(found)


@pytest.mark.parametrize("workers", [0, 2])
def test_it_changes_nothing(method, workers):
    def run(scans):
        torch.manual_seed(0), random.seed(0)
        own, seen = random.Random(0), []
        items = Items(lambda i: seen.append(i) or i + own.random() + random.random() + torch.rand(()))
        loader = TfmdDL(items, 2, True, num_workers=workers)
        if scans:
            find_bad_items(loader)
        return list(seen), [batch.tolist() for batch in loader]

    assert run(True) == run(False)


@pytest.mark.timeout(120)
def test_ctrl_c_keeps_what_was_found(spawn, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A run in the background starts with it ignored.

    def item(i):
        if i == 20:
            (tmp_path / "reached").touch()
            threading.Event().wait(100)
        return 1 // i

    def interrupt():
        eventually((tmp_path / "reached").exists, 60)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    found = find_bad_items(DataLoader(Items(item, 40), 2, num_workers=1))
    assert found.items == [0] and not found.is_complete and "before Ctrl-C" in str(found)


def test_what_cannot_be_scanned_says_why(spawn):
    class Stream(IterableDataset):
        def __iter__(self):
            yield 1

    for wrong in ([1, 2], DataLoader(Stream())):
        with pytest.raises(TypeError, match="items have an index"):
            find_bad_items(wrong)
    stuck = DataLoader(Items(abs, rows=(i for i in "a")), num_workers=1)
    with pytest.raises(PickleCheckError, match="stuck.dataset.rows"):
        find_bad_items(stuck)
