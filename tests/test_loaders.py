"""fastai's loaders with workers give what they give without."""

import inspect
import multiprocessing
import os
import sys
import weakref
from types import SimpleNamespace

import fastai.data.load
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders
from fastai.text.all import LMDataLoader, SortedDL, TensorText, pad_input
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    DataLoader,
    ImageBlock,
    ImageDataLoaders,
    Learner,
    TfmdDL,
    Transform,
    defaults,
    get_image_files,
    parent_label,
    set_seed,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastai_mpfix import PickleCheckError, worker_context
from fastai_mpfix.loaders.loop import worker_side as epoch

from support import Items, assert_same


def assert_epochs_match(build):
    def two_epochs(workers):
        set_seed(0)
        loader = build(workers)
        assert loader.fake_l.num_workers == workers
        return [*loader, *loader]

    assert_same(two_epochs(0), two_epochs(2))


@pytest.mark.slow
@settings(derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 30), st.integers(1, 9), st.integers(1, 3), st.booleans(), st.booleans(), st.booleans())
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_any_loader_matches_no_workers(method, size, batch_size, workers, drop_last, shuffle, is_fastai):
    def two_epochs(count):
        set_seed(0)
        cls = DataLoader if is_fastai else torch.utils.data.DataLoader
        items = Items(lambda i: (torch.full((700,), i), i), size)
        loader = cls(items, batch_size=batch_size, num_workers=count, drop_last=drop_last, shuffle=shuffle and size > 0)
        return [*loader, *loader]

    assert_same(two_epochs(0), two_epochs(workers))


@pytest.fixture
def files(digits):
    return get_image_files(digits).sorted()[::45]


def test_vision_weighted_and_partial(method, files):
    block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=lambda items: (range(len(items)), [0]))
    assert_epochs_match(lambda n: block.dataloaders(files, bs=4, num_workers=n).train)
    assert_epochs_match(
        lambda n: (
            block.datasets(files).weighted_dataloaders(range(40), 4, after_item=block.item_tfms, num_workers=n).train
        )
    )
    assert_epochs_match(
        lambda n: block.datasets(files).partial_dataloaders(12, 4, after_item=block.item_tfms, num_workers=n).train
    )


def test_get_preds_and_test_dl(method, files):
    def predictions(workers):
        set_seed(0)
        dls = ImageDataLoaders.from_path_func(".", files, lambda path: int(path.stem) % 2, bs=4, num_workers=workers)
        learn = Learner(dls, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)))
        return learn.get_preds(), learn.get_preds(dl=dls.test_dl(files))

    assert_same(predictions(0), predictions(2))


def test_text(method):
    texts = [TensorText(torch.arange(5 + i % 7) + i) for i in range(40)]
    assert_epochs_match(lambda n: LMDataLoader(texts, bs=2, seq_len=9, shuffle=True, num_workers=n))
    pairs = [(text, len(text)) for text in texts]
    assert_epochs_match(lambda n: SortedDL(pairs, bs=4, shuffle=True, before_batch=pad_input, num_workers=n))


def test_tabular(method):
    frame = pd.DataFrame({"kind": list("abc") * 20, "level": np.arange(60.0), "y": np.arange(60.0) % 2})
    columns = {"cat_names": ["kind"], "cont_names": ["level"], "y_names": "y", "procs": [Categorify, Normalize]}
    assert_epochs_match(lambda n: TabularDataLoaders.from_df(frame, bs=8, num_workers=n, **columns).train)


def test_a_dataset_of_unknown_length(method):
    class Stream:
        def __iter__(self):
            return iter(range(7))

    assert torch.cat(list(DataLoader(Stream(), bs=2, num_workers=1))).tolist() == list(range(7))


def test_a_rule_added_after_a_miss_is_used():
    class Double(Transform):
        def encodes(self, x: int):
            return 2 * x

    assert [Double()(x) for x in ("a", "a", 2, "a")] == ["a", "a", 4, "a"]
    with pytest.raises(LookupError, match="could not be resolved"):
        Double().encodes("a")

    @Double
    def encodes(self, x: str):
        return x + x

    assert Double()("a") == "aa"


def test_setting_num_workers_loses_nothing(method):
    loader = DataLoader(Items(lambda i: (i, os.getpid())), bs=2)
    loader.num_workers = 2
    items, pids = (torch.cat(column).tolist() for column in zip(*loader))
    assert items == list(range(8)) and len(set(pids) - {os.getpid()}) == 2 == loader.num_workers
    assert loader.one_batch()[0].tolist() == [0, 1]
    loader.num_workers = 0
    assert len(list(loader)) == 4


def test_what_workers_never_use_is_not_sent(spawn):
    stream = (i for i in range(99))
    loader = TfmdDL(range(8), bs=2, num_workers=2, after_batch=lambda batch: next(stream))
    loader.it = stream
    assert list(loader) == [0, 1, 2, 3]


def test_options_are_honoured_and_handed_on():
    items = Items(lambda i: type(multiprocessing.current_process()).__name__, 1)
    options = {"prefetch_factor": 5, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(items, num_workers=1, **options).new()
    assert (loader.fake_l.prefetch_factor, loader.fake_l.persistent_workers) == (5, True)
    assert list(loader) == ["SpawnProcess"]
    with pytest.raises(ValueError, match="start method"):
        DataLoader(items, multiprocessing_context="thread")


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_the_user_s_own_context_is_left_alone():
    loader = torch.utils.data.DataLoader(
        Items(lambda i: i), num_workers=1, multiprocessing_context=multiprocessing.get_context("spawn")
    )
    with pytest.raises(Exception, match="local") as caught:
        iter(loader)
    assert not isinstance(caught.value, PickleCheckError)


def test_a_worker_frees_a_batch_s_items_before_it_loads_the_next(method):
    class Counted:
        alive = 0

        def __init__(self, _):
            self.others, Counted.alive = Counted.alive, Counted.alive + 1
            weakref.finalize(self, lambda: setattr(Counted, "alive", Counted.alive - 1))

    loader = DataLoader(Items(Counted, 8), bs=3, num_workers=1, do_batch=lambda items: [each.others for each in items])
    assert list(loader) == [[0, 1, 2], [0, 1, 2], [0, 1]]


def test_a_batch_may_be_the_list_of_its_items(method):
    assert list(DataLoader(range(5), bs=2, num_workers=2, do_batch=lambda items: items)) == [[0, 1], [2, 3], [4]]


@pytest.mark.slow
def test_our_context_is_also_an_ordinary_one():
    context = worker_context("spawn")
    answers = context.Queue()
    process = context.Process(target=lambda n: answers.put(n + 1), args=(1,))
    process.start()
    assert answers.get(timeout=120) == 2
    process.join()


def test_torch_s_worker_loop_has_the_arguments_we_expect():
    names = list(inspect.signature(torch.utils.data._utils.worker._worker_loop).parameters)
    places = epoch.INDEX_QUEUE, epoch.DATA_QUEUE, epoch.DONE_EVENT, epoch._COLLATE, epoch._INITIALISE, epoch.WORKER_ID
    expected = ["index_queue", "data_queue", "done_event", "collate_fn", "init_fn", "worker_id"]
    assert [names[place] for place in places] == expected


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_platforms_keep_their_workers_and_spawn_them(platform, monkeypatch, files):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(fastai.data.load, "IN_NOTEBOOK", True)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "fork")
    dls = ImageDataLoaders.from_name_func(
        ".", files, lambda name: int(name[:-4]) % 2, bs=4, num_workers=3, device="cpu"
    )
    assert dls.valid.new().fake_l.num_workers == 3 and worker_context().get_start_method() == "spawn"


def test_the_default_count_is_stock_s_however_little_memory_there_is(spawn, monkeypatch):
    monkeypatch.setattr(defaults, "cpus", 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 << 30))
    assert TfmdDL(range(8)).fake_l.num_workers == 16
