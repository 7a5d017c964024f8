"""profile_loader finds the slow stage and a worker count, and changes nothing."""

import copy
import pickle
import random
import time

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    Callback,
    CSVLogger,
    DataBlock,
    ImageDataLoaders,
    Learner,
    MixUp,
    MSELossFlat,
    Resize,
    TensorImage,
    TfmdDL,
    Transform,
    aug_transforms,
    set_seed,
)
from torch import nn
from torch.utils.data import DataLoader, get_worker_info
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastai_mpfix import profile_loader
from fastai_mpfix.checks.profiler import profiling
from fastai_mpfix.checks.profiler.profile_report import LoaderProfile

from support import Items

pytestmark = pytest.mark.timeout(180)


@pytest.fixture(autouse=True)
def short_measures(monkeypatch):
    for name in ("_STAGE_SECONDS", "_COUNT_SECONDS", "_STEP_SECONDS"):
        monkeypatch.setattr(profiling, name, 0.5)
    monkeypatch.setattr(profiling, "_TOTAL_SECONDS", 170)
    monkeypatch.setattr(profiling, "usable_cores", lambda: 2)


class Sleepy(Transform):
    def __init__(self, seconds):
        self.seconds = seconds

    def encodes(self, x: torch.Tensor):
        time.sleep(self.seconds)
        return x


def points(item_seconds=0.0, **options):
    block = DataBlock(get_x=lambda i: torch.tensor([i / 64]), get_y=lambda i: i / 32, item_tfms=Sleepy(item_seconds))
    return block.dataloaders(range(200), bs=4, device="cpu", **{"num_workers": 0, **options})


def test_a_slow_transform_is_named_and_workers_are_advised(method):
    dls = points(0.02)
    profile = dls.profile_loader()
    assert next(iter(profile.stages)) == "Sleepy" and profile.stages["Sleepy"] >= 0.02
    assert {"collation", "<lambda>", "<lambda> (2)", "ToTensor"} <= profile.stages.keys()
    assert sorted(profile.throughput) == [0, 1, 2] and profile.best_workers == 2 and profile.waiting_share is None
    assert "dls.train" in str(profile) and "num_workers=2" in str(profile)


def test_torchvision_s_transforms_and_a_collate_function(digits):
    def slow_collate(items):
        time.sleep(0.002 * len(items))
        return len(items)

    steps = transforms.Compose([transforms.RandomApply([transforms.Grayscale()], 1), transforms.ToTensor()])
    loader = DataLoader(ImageFolder(digits, steps), 8, shuffle=True, collate_fn=slow_collate)
    stages = profile_loader(loader).stages
    assert stages["collation"] >= 0.002
    assert stages.keys() == {"collation", "RandomApply", "Grayscale", "ToTensor", "ImageFolder itself"}
    assert type(steps.transforms[1]) is transforms.ToTensor and loader.collate_fn is slow_collate


@pytest.mark.parametrize("item_seconds, step_seconds", [(0.02, 0), (0, 0.1)])
def test_the_share_of_waiting(item_seconds, step_seconds):
    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(step_seconds)
            return super().forward(x)

    profile = Learner(points(item_seconds), Slow(1, 1), MSELossFlat()).profile_loader()
    assert profile.step_seconds >= step_seconds and (profile.waiting_share > 0.5) == bool(item_seconds)
    assert not item_seconds or "is a bottleneck" in str(profile)


def test_training_goes_on_as_if_there_had_been_no_profile(digits, tmp_path):
    class Counts(Callback):
        def __init__(self):
            self.steps, self.draws = [], random.Random(0)

        def before_batch(self):
            self.steps.append(self.draws.random())

    def trained(look):
        set_seed(0)
        options = {"item_tfms": Resize(6), "batch_tfms": aug_transforms(), "num_workers": 0, "device": "cpu"}
        dls = ImageDataLoaders.from_folder(digits, valid_pct=0.02, bs=256, **options)
        model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(108, 10))
        learn = Learner(dls, model, cbs=[Counts(), MixUp(), CSVLogger()], path=tmp_path)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
            log = (tmp_path / "history.csv").read_text()
            look(learn)
            assert (tmp_path / "history.csv").read_text() == log and not model.training
            learn.fit(1)
        weights = [each.tolist() for each in model.state_dict().values()]
        return weights, learn.counts.steps, learn.recorder.values, random.random(), np.random.rand()

    def profiled(learn):
        assert learn.profile_loader().step_seconds > 0

    assert trained(profiled) == trained(id)


def test_a_loader_and_its_dataset_are_left_as_they_were():
    cache, order = {}, torch.Generator().manual_seed(0)
    loader = DataLoader(Items(lambda i: cache.setdefault(i, i), 64), 8, shuffle=True, generator=order)
    before, state = copy.copy(vars(loader)), order.get_state()
    assert profile_loader(loader).best_workers == 0
    assert not cache and vars(loader) == before and torch.equal(order.get_state(), state)


def test_very_slow_items_get_smaller_batches():
    loader = DataLoader(Items(lambda i: (time.sleep(0.2), i)[1], 10_000), 5000)  # One whole batch would time out.
    assert profile_loader(loader).stages["Items itself"] >= 0.2


def test_a_stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield 1

    assert sorted(profile_loader(DataLoader(Stream(), 4)).throughput) == [0, 1, 2]


def test_what_cannot_reach_workers_is_measured_here_and_named(spawn):
    profile = profile_loader(DataLoader(Items(abs, source=(i for i in "ab")), 2))
    assert profile.best_workers == 0 and "dataset.source" in str(profile)


def test_what_loads_only_in_workers_is_measured_there():
    profile = profile_loader(DataLoader(Items(lambda i: get_worker_info().id), 2, num_workers=1))
    assert sorted(profile.throughput) == [1, 2] and "do not load in this process" in str(profile)


def test_the_counts_stay_within_memory(spawn, monkeypatch):
    monkeypatch.setattr("fastai_mpfix.loaders.count.worker_count.free_memory", lambda: -(1 << 40))
    assert sorted(profile_loader(DataLoader(range(8), 2)).throughput) == [0, 1]


def test_bad_input():
    with pytest.raises(TypeError, match="takes a DataLoader"):
        profile_loader([1, 2])
    with pytest.raises(ValueError, match="no batches"):
        profile_loader(DataLoader([]))
    with pytest.raises(ValueError, match="only once"):
        profile_loader(DataLoader(range(4), sampler=(i for i in range(4))))
    with pytest.raises(ZeroDivisionError):
        profile_loader(DataLoader(Items(lambda i: 1 / 0), num_workers=1))


def test_the_user_s_text_stays_text():
    profile = LoaderProfile("<i>", 0, {"<b>": 1.0}, {0: 1.0}, notes=["<script>"])
    page = pickle.loads(pickle.dumps(profile))._repr_html_()
    assert not any(tag in page for tag in ("<i>", "<b>", "<script>")) and "&lt;b&gt;" in page


def test_batch_transforms_are_marked_and_explain_why_workers_do_not_help():
    def blur(batch):
        time.sleep(0.01)
        return batch

    measured = profile_loader(TfmdDL(list(range(64)), bs=8, after_batch=blur, num_workers=0))
    assert measured.batch_stages >= {"blur"} and "collation" not in measured.batch_stages
    stages = {"blur": 0.009, "decode": 0.001}
    text = str(LoaderProfile("dl", 0, stages, {0: 100, 2: 101}, 0.1, 0.5, batch_stages=measured.batch_stages))
    assert "blur (batch)" in text and "Workers do not help, since the batch stages take most" in text


def test_a_fused_stage_is_named_by_all_its_members():
    block = DataBlock(
        get_x=lambda i: TensorImage(torch.rand(3, 8, 8)), get_y=lambda i: 1.0, batch_tfms=aug_transforms()
    )
    stages = profile_loader(block.dataloaders(range(20), bs=4, num_workers=0)).stages
    assert {"Flip + Rotate + Zoom + Warp", "Brightness + Contrast"} <= stages.keys()


def test_a_loader_of_single_tensors():
    assert profile_loader(DataLoader(torch.ones(8, 3), batch_size=None)).stages
