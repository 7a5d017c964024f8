"""The check compares a worker's batch with this process's; and the callback and the advice are right."""

import functools
import os
import queue
import random
import threading
import time
import warnings
import zlib

import numpy as np
import pytest
import torch
from fastai.vision.all import Callback, DataLoaders, Datasets, Learner, MSELossFlat, TfmdDL
from torch.utils.data import DataLoader, get_worker_info

from fastai_mpfix import PickleCheckCallback, PickleCheckError, check_pickle

from support import Items

pytestmark = pytest.mark.usefixtures("spawn")
CALLS = 0


class Forgetful:
    """Its pickle drops its gain."""

    gain = 1.0

    def __init__(self):
        self.gain = 2.0

    def __getstate__(self):
        return {}


@pytest.mark.parametrize("make", [DataLoader, TfmdDL])
def test_each_field_that_differs_is_named_and_none_that_is_meant_to(make):
    scaler, generator = Forgetful(), np.random.default_rng()

    def item(i):
        info = get_worker_info()
        varying = {"time": time.time(), "worker": info.id if info else -1, "pid": os.getpid(), "set up": dataset.offset}
        drawn = {"noise": torch.rand(2), "own": generator.random(), "unseeded": np.random.default_rng().random()}
        return {"i": i, "meta": {"gain": scaler.gain}, "name": f"gain {scaler.gain}", **varying, **drawn}

    def set_up(*_):
        dataset.offset = 9

    dataset = Items(item, offset=0)
    loader = make(dataset, 4, True, num_workers=2, **{"wif" if make is TfmdDL else "worker_init_fn": set_up})
    paths = [each.path for each in check_pickle(loader).problems]
    assert paths == ["next(iter(loader))['meta']['gain']", "next(iter(loader))['name']"]


def test_the_digits_of_the_process_id_excuse_only_themselves():
    scaler, name = Forgetful(), f"photo_{os.getpid()}.jpg"
    items = Items(lambda i: {"lost": f"{scaler.gain}/{name}", "scratch": f"{name}/{os.getpid()}"})
    loader = DataLoader(items, num_workers=1)
    assert [each.path for each in check_pickle(loader).problems] == ["next(iter(loader))['lost']"]


@pytest.mark.parametrize("make", [DataLoader, TfmdDL])
def test_the_comparison_leaves_no_trace(make):
    class Rows:
        loads, handle = 0, None

        def __init__(self, file):
            self.cache, self.hits, self.totals, self.file = {}, np.zeros(8), torch.zeros(8), file
            self.rng, self.slow = random.Random(0), functools.lru_cache(lambda i: i)

        def __len__(self):
            return 8

        def __getitem__(self, i):
            global CALLS
            CALLS, Rows.loads, self.handle = CALLS + 1, Rows.loads + 1, threading.Lock()
            self.cache[i] = self.hits[i] = self.totals[i] = 1 + self.slow(i)
            return self.rng.random(), self.file.seek(i), len(self.file.read(1))

    def state():
        own = rows.cache, rows.hits.sum(), rows.totals.sum(), rows.rng.getstate(), rows.slow.cache_info().currsize
        shared = CALLS, Rows.loads, rows.handle, file.tell(), random.getstate(), torch.get_rng_state().sum()
        return repr((own, shared, sorted(vars(loader)), loader.rng.getstate() if make is TfmdDL else None))

    with open(__file__, "rb") as file:
        rows = Rows(file)
        loader = make(rows, 4, True, num_workers=1)
        before = state()
        assert check_pickle(loader).ok and state() == before


def test_a_failure_in_the_worker_alone_names_on_worker_start():
    (alone,) = check_pickle(DataLoader(Items(lambda i: 1 / (get_worker_info() is None)), num_workers=1)).problems
    (both,) = check_pickle(DataLoader(Items(lambda i: 1 / 0), num_workers=1)).problems
    assert "on_worker_start" in alone.fix and "on_worker_start" not in both.fix and "ZeroDivisionError" in both.reason


def learner(path, make, *callbacks):
    datasets = Datasets(range(16), [[make], [lambda i: torch.ones(1)]], splits=[range(12), range(12, 16)])
    dls = datasets.dataloaders(4, num_workers=1)
    return Learner(dls, torch.nn.Linear(1, 1), MSELossFlat(), path=path, cbs=[PickleCheckCallback(), *callbacks])


def test_the_callback_warns_of_a_difference(tmp_path):
    scaler = Forgetful()
    with pytest.warns(UserWarning, match=r"next\(iter\(.*train\)\)\[0\]\n.*another value"):
        learner(tmp_path, lambda i: torch.tensor([scaler.gain])).fit(1)


def test_the_callback_loads_nothing_of_a_torch_loader_here(tmp_path):
    def item(i):
        (tmp_path / str(os.getpid())).touch()
        return torch.ones(1), torch.ones(1)

    dls = DataLoaders(*[DataLoader(Items(item), 4, num_workers=1)] * 2)
    Learner(dls, torch.nn.Linear(1, 1), MSELossFlat(), path=tmp_path, cbs=PickleCheckCallback()).fit(1)
    assert os.listdir(tmp_path) and str(os.getpid()) not in os.listdir(tmp_path)


def test_the_callback_lets_a_data_error_through_as_it_is(tmp_path):
    with pytest.raises(RuntimeError, match="is the same size") as caught:
        learner(tmp_path, lambda i: torch.ones(1 + i)).fit(1)
    assert type(caught.value) is RuntimeError


def test_the_callback_refuses_no_fit_that_another_callback_prepares(tmp_path):
    plan = {"level": 1.0}

    class Prepare(Callback):
        def before_fit(self):
            plan.update(level=1.0, source=None)

    learn = learner(tmp_path, lambda i: torch.tensor([plan["level"]]), Prepare())
    for unprepared in ({"level": None}, {"source": (i for i in range(3))}):
        plan.update(unprepared)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The export would fail, as things stand when the fit begins.
            learn.fit(1)


def test_the_callback_still_refuses_what_no_callback_has_mended(tmp_path):
    class Idle(Callback):
        def before_fit(self):
            pass

    learn = learner(tmp_path, lambda i: torch.ones(1), Idle())
    learn.dls.valid.source, before = (i for i in range(3)), learn.model.weight.clone()
    with pytest.raises(PickleCheckError, match="valid.source"):
        learn.fit(1)
    assert torch.equal(learn.model.weight, before)


def test_a_library_s_type_is_not_taken_for_its_factory_nor_looked_into():
    things = {"packer": zlib.compressobj(), "waiting": queue.Queue()}
    things["waiting"].put(i for i in range(3))
    problems = check_pickle(things).problems
    assert [each.path for each in problems] == ["things['packer']", "things['waiting']"]
    assert all("per_worker(...)  # The dots stand for the function that made it" in each.fix for each in problems)
