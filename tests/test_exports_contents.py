"""What an export holds, and what it leaves out."""

import functools
import sys

import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import Datasets
from fastai.data.transforms import IndexSplitter
from fastai.learner import Learner, Metric, load_learner
from fastai.metrics import RocAucBinary
from fastcore.imports import noop
from torch import nn
from torch.nn.utils import parametrizations

from fastai_mpfix import PickleCheckCallback, disable_mpfix, enable_mpfix, picklable

from support import Items, values

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def learner(path, model=None, loading=None, **options):
    block = DataBlock(
        (TransformBlock, CategoryBlock),
        get_x=lambda i: torch.tensor([i / 16]),
        get_y=lambda i: i % 2,
        splitter=IndexSplitter(range(8)),
    )
    dls = block.dataloaders(range(16), bs=4, device="cpu", **{"num_workers": 0} if loading is None else loading)
    return Learner(dls, model or nn.Sequential(nn.Linear(1, 2)), path=path, **options)


def exported(learn):
    learn.export()
    return torch.load(learn.path / "export.pkl", weights_only=False)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("loading", [{}, {"num_workers": 3}], ids=["default", "given"])
def test_with_no_code_in_it_the_worker_count_is_the_one_that_stock_stores(tmp_path, monkeypatch, platform, loading):
    def stored():
        dls = Datasets(torch.ones(8, 1), [[noop], [noop]], splits=[range(4), range(4, 8)]).dataloaders(2, **loading)
        learn = Learner(dls, nn.Linear(1, 1), nn.MSELoss(), path=tmp_path)
        return [dl.fake_l.num_workers for dl in exported(learn).dls.loaders]

    monkeypatch.setattr(sys, "platform", platform)
    ours = stored()
    disable_mpfix()
    try:
        assert ours == stored() and any(ours) == (platform == "linux")
    finally:
        enable_mpfix()


def test_no_metric_keeps_its_labels(tmp_path):
    class Keeps(Metric):
        value = 0

        def __init__(self):
            self.labels = []

        def reset(self):
            self.labels.clear()

        def accumulate(self, learn):
            self.labels += learn.y.tolist()

    learn = learner(tmp_path, metrics=[RocAucBinary(), Keeps()])
    learn.fit(1)
    area, keeps = exported(learn).metrics
    assert area.targs == area.preds == keeps.labels == []
    assert sum(map(len, learn.metrics[0].targs)) == len(learn.metrics[1].labels) == 8


def test_a_csv_logger_and_other_closed_files(tmp_path):
    learn = learner(tmp_path, cbs=[CSVLogger(), PickleCheckCallback(strict=True)])
    with open(tmp_path / "notes", "wb") as learn.notes:
        learn.notes.write(b"kept")
    for _ in range(2):
        learn.fit(1)
    history = (tmp_path / "history.csv").read_text()
    assert exported(learn).notes.closed and learn.csv_logger.file.closed
    assert (tmp_path / "history.csv").read_text() == history and (tmp_path / "notes").read_bytes() == b"kept"


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_module(name, tmp_path, spawn):
    layer = getattr(parametrizations, name)(nn.Linear(1, 2)).eval()
    twin, x = exported(learner(tmp_path, nn.Sequential(layer))).model[0], torch.ones(1)
    assert torch.equal(twin(x), layer(x)) and twin.state_dict().keys() == layer.state_dict().keys()
    nn.utils.parametrize.remove_parametrizations(twin, "weight")
    assert type(twin) is nn.Linear
    assert values(Items(lambda i: layer(x).tolist(), 1)) == [layer(x).tolist()]


def test_a_partial_s_keywords_go_as_they_are_now(tmp_path):
    def scaler(factor):
        return lambda x, offset=0: x * factor + offset

    edited, triple = picklable(scaler(3)), picklable(scaler(3))
    edited.keywords["factor"] = 5
    learn = learner(tmp_path)
    learn.steps = [edited, functools.partial(triple, factor=7), functools.partial(triple, offset=1), triple]
    for _ in range(2):  # Before and after the live ones have been called.
        assert [step(2) for step in exported(learn).steps] == [10, 14, 7, 6] == [step(2) for step in learn.steps]
    assert b"fastai_mpfix.closures" not in (tmp_path / "export.pkl").read_bytes()


def test_a_closure_that_takes_any_keyword_gets_the_caller_s():
    def passes_on(size):
        return lambda x, **options: (x * size, options)

    assert picklable(passes_on(2))(1, size=9) == (2, {"size": 9})


def test_weights_are_told_from_an_export(tmp_path):
    with pytest.raises(Exception, match="learn.load"):
        load_learner(learner(tmp_path).save("weights"))
