"""With `same_batches`, a seed fixes every batch, whatever the worker count and the start method."""

import itertools
import multiprocessing
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.distributed import DistributedDL
from fastai.tabular.all import TabularDataLoaders
from fastai.text.all import LMDataLoader, SortedDL, TensorText, pad_input
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    Datasets,
    ImageBlock,
    Learner,
    RandomResizedCrop,
    TfmdDL,
    aug_transforms,
    get_image_files,
    parent_label,
    set_seed,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import data

from fastai_mpfix import disable_mpfix, enable_mpfix
from fastai_mpfix.core import notices

from support import METHODS, SPAWNED, Items, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def the_option_is_on(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    enable_mpfix(same_batches=True)
    yield
    enable_mpfix()


def global_draws():
    return random.random(), np.random.randn(), torch.rand(1).item()


class Noisy(data.Dataset):
    """Draws from every kind of generator. None of its own is seeded, and `image` and `mask` are equal."""

    shared = random.Random()

    def __init__(self, count=12):
        seed = random.SystemRandom().getrandbits(32)
        self.count, self.legacy, self.torch_s = count, np.random.RandomState(), torch.Generator()
        self.steps = [{"image": np.random.default_rng(seed)}, {"mask": np.random.default_rng(seed)}]
        self.torch_s.manual_seed(seed)

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        image, mask = self.steps[0]["image"].random(), self.steps[1]["mask"].random()
        assert image == mask
        own = image, self.legacy.randn(), self.shared.random(), torch.rand(1, generator=self.torch_s).item()
        return torch.tensor([int(i), *global_draws(), *own], dtype=torch.float64)


class Eager:
    def __iter__(self):
        return iter(np.random.permutation(12).tolist())


class Lazy:
    def __init__(self):
        self.rng = random.Random(3)

    def __iter__(self):
        return ((self.rng.randrange(12) + random.randrange(12)) % 12 for _ in range(12))


ORDERS = {
    "in order": lambda: {},
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 12, 12)},
    "eager": lambda: {"sampler": Eager()},
    "lazy": lambda: {"sampler": Lazy()},
}


def observe(loader, stops):
    """Each batch, with the main process's draws between them, over epochs that may be cut short."""
    seen = []
    for stop in stops:
        seen += [(batch, global_draws()) for batch in itertools.islice(loader, stop)]
        seen.append(global_draws())
    return seen


def reseed_everything(_):
    set_seed(0)
    getattr(data.get_worker_info().dataset, "legacy", np.random).seed(0)


@pytest.mark.slow
@settings(derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 99),
    order=st.sampled_from([*ORDERS, "fastai"]),
    size=st.sampled_from([None, 1, 5]),
    stops=st.lists(st.sampled_from([None, None, 1, 2]), min_size=1, max_size=3),
    workers=st.integers(1, 3),
    persistent=st.booleans(),
    initialise=st.sampled_from([None, reseed_everything]),
)
def test_any_loader_at_any_count(method, seed, order, size, stops, workers, persistent, initialise):
    def run(**loading):
        set_seed(seed)
        if order == "fastai":
            loader = TfmdDL(Noisy(), size, shuffle=True, **loading)
            return [loader.one_batch(), *observe(loader, stops)]
        return observe(data.DataLoader(Noisy(), size, worker_init_fn=initialise, **ORDERS[order](), **loading), stops)

    assert_same(run(num_workers=0), run(num_workers=workers, persistent_workers=persistent))


def test_batches_epochs_generators_seeds_and_ranks_all_draw_differently(monkeypatch):
    draws = []
    for seed, rank in [(0, "0"), (0, "1"), (1, "0")]:
        set_seed(seed)
        monkeypatch.setenv("RANK", rank)
        loader = data.DataLoader(Noisy(4), None, num_workers=2)
        draws += [value for row in [*loader, *loader] for value in row[1:].tolist()]
    assert len(set(draws)) == len(draws) == 3 * 8 * 7


def test_ranks_with_one_seed_still_agree_on_the_order(monkeypatch):
    def order(rank):
        set_seed(0)
        monkeypatch.setenv("RANK", rank)
        return list(data.DataLoader(range(20), None, shuffle=True))

    assert order("0") == order("1") != list(range(20))


def test_a_loader_inside_an_item(method):
    def run(workers):
        set_seed(0)
        items = Items(lambda i: list(data.DataLoader(Items(lambda j: random.random(), 2), None, shuffle=True)), 3)
        return list(data.DataLoader(items, None, num_workers=workers))

    assert run(0) == run(2)


class OnTheCPU(DistributedDL):
    def _broadcast(self, indices, rank):
        return indices


def jitter(item):
    return item + random.randrange(9)


def fastai_loader(kind, workers):
    texts = [TensorText(torch.arange(5 + i % 7) + i) for i in range(24)]
    loading = {"num_workers": workers, "after_item": jitter}
    if kind == "language":
        return LMDataLoader(texts, bs=2, seq_len=9, shuffle=True, **loading)
    if kind == "sorted":
        return SortedDL([(text, 0) for text in texts], bs=4, shuffle=True, before_batch=pad_input, **loading)
    if kind == "tabular":
        frame = pd.DataFrame({"level": np.arange(40.0), "y": np.arange(40.0)})
        shuffled = {"num_workers": workers, "before_batch": lambda rows: random.sample(rows, len(rows))}
        return TabularDataLoaders.from_df(frame, cont_names=["level"], y_names="y", bs=8, **shuffled).train
    datasets = Datasets(range(24), [[lambda i: torch.rand(1) + i]], splits=[range(20), range(20, 24)])
    if kind == "weighted":
        return datasets.weighted_dataloaders(range(20), 4, **loading).train
    if kind == "partial":
        return datasets.partial_dataloaders(12, 4, **loading).train
    return OnTheCPU(datasets.dataloaders(2, **loading).train, rank=1, world_size=2)


@pytest.mark.parametrize("kind", ["language", "sorted", "tabular", "weighted", "partial", "distributed"])
def test_fastai_s_loaders(method, kind):
    def run(workers):
        set_seed(0)
        return observe(fastai_loader(kind, workers), [None, 1, None])

    assert_same(run(0), run(2))


def test_a_vision_model_trains_to_the_same_weights(digits, tmp_path):
    def trained(workers, method):
        before = multiprocessing.get_start_method(allow_none=True)
        multiprocessing.set_start_method(method, force=True)
        set_seed(0)
        steps = {"item_tfms": RandomResizedCrop(6), "batch_tfms": aug_transforms()}
        block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, **steps)
        dls = block.dataloaders(get_image_files(digits).sorted()[::12], bs=16, num_workers=workers, device="cpu")
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(64, 10))
        learn = Learner(dls, model, path=tmp_path, cbs=MixUp())
        try:
            learn.fit_one_cycle(2)
        finally:
            multiprocessing.set_start_method(before, force=True)
        return list(model.state_dict().values())

    expected = trained(0, SPAWNED)
    for workers, method in itertools.product([1, 3], {"fork", SPAWNED}.intersection(METHODS)):
        assert_same(expected, trained(workers, method))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


IRREGULAR = {
    "a stream": lambda: data.DataLoader(Stream(), num_workers=2),
    "in_order=False": lambda: data.DataLoader(range(4), num_workers=2, in_order=False),
    "skips items": lambda: TfmdDL(range(8), 2, num_workers=2, after_item=lambda i: i if i % 3 else None),
    "own sample": lambda: TfmdDL(range(8), 2, num_workers=2, sample=lambda: iter(range(4))),
}


@pytest.mark.parametrize("reason", IRREGULAR)
def test_it_warns_once_where_it_cannot_hold(method, reason):
    loader = IRREGULAR[reason]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(loader) and list(loader)
    (message,) = [str(each.message) for each in caught if "same_batches" in str(each.message)]
    assert reason in message


@pytest.mark.parametrize("make", [data.DataLoader, TfmdDL])
def test_without_it_a_forked_run_keeps_stock_s_numbers(fork, make):
    def run():
        set_seed(0)
        return observe(make(Items(lambda i: global_draws()), 2, True, num_workers=2), [None, 1])

    enable_mpfix()
    ours = run()
    disable_mpfix()
    assert_same(run(), ours)


def test_it_needs_reseed():
    with pytest.raises(ValueError, match="reseed=True"):
        enable_mpfix(reseed=False, same_batches=True)
