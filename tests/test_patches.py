"""Each group of patches is applied whole or not at all, whichever private name a library has moved."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pickle
import pkgutil
import re
import sys
import warnings
from pathlib import Path

import plum
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.learner import Learner, load_learner
from fastai.torch_core import TensorImage
from torch.utils.data import DataLoader

import fastai_mpfix
from fastai_mpfix import PickleCheckCallback, check_pickle, disable_mpfix, enable_mpfix, no_workers, picklable
from fastai_mpfix.core import notices
from fastai_mpfix.core.groups import FASTAI_LOADERS, WORKERS, stood_aside
from fastai_mpfix.core.origins import package_of
from fastai_mpfix.core.undo import own_value
from fastai_mpfix.patches import GROUPS

from support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def is_in_use(row):
    if not importlib.util.find_spec(package_of(row.module)):
        return False
    return row.is_needed(importlib.import_module(row.module))


ROWS = [(group, row) for group in GROUPS for row in group.patches if is_in_use(row)]
# The row that supplies a pool changes nothing where fastcore has one, and nor do those for speed if plum is compiled.
IS_COMPILED = not inspect.isfunction(plum.Function.resolve_method)
CHANGES = [(group, row) for group, row in ROWS if row.reason and row.target != "ProcessPoolExecutor"]
CHANGES = [(group, row) for group, row in CHANGES if not (IS_COMPILED and group.name == "dispatch speed")]


def values_now():
    return [own_value(*row.place(sys.modules[row.module])) for _, row in CHANGES]


@pytest.fixture
def stock(monkeypatch):
    """What the libraries have in the place of each of `CHANGES`. The patches are off until the test enables them."""
    monkeypatch.setattr(notices, "_said", set())
    disable_mpfix()
    yield values_now()
    disable_mpfix()
    enable_mpfix()
    assert not stood_aside


@contextlib.contextmanager
def moved(row):
    """Without the row's table or target, or where that is inherited or a part of a function, without its owner."""
    module, path = row.table.split(":") if row.table else (row.module, row.target)
    path = path.split(".")
    while True:
        owner = functools.reduce(getattr, path[:-1], pkgutil.resolve_name(module))
        is_inherited = isinstance(owner, type) and any(path[-1] in vars(base) for base in owner.__mro__[1:])
        if path[-1] in getattr(owner, "__dict__", ()) and not is_inherited:
            break
        path.pop()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, path[-1])
        yield


def enable_without(row):
    """The warnings of an import that does not find the row's name. The name is then back, so that stock works."""
    with moved(row), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        enable_mpfix()
        enable_mpfix()
    return [str(each.message) for each in caught]


def test_every_patch_is_applied_and_undone(stock):
    enable_mpfix()
    assert [row.name for (_, row), old, new in zip(CHANGES, stock, values_now()) if old is new] == []
    disable_mpfix()
    assert [row.name for (_, row), old, new in zip(CHANGES, stock, values_now()) if old is not new] == []
    for original in stock:
        assert not str(getattr(original, "__module__", "")).startswith("fastai_mpfix")
        assert Path(fastai_mpfix.__file__).parent not in Path(str(getattr(original, "co_filename", ""))).parents


REMOVABLE = [pair for pair in ROWS if not pair[1].is_new and pair[1].only_with != "ProcessPoolExecutor"]


@pytest.mark.parametrize("group, row", REMOVABLE, ids=[row.name for _, row in REMOVABLE])
def test_a_moved_name_costs_its_group_and_one_warning(stock, group, row):
    texts = enable_without(row)
    assert len(texts) == 1 + 2 * (row.target == "DataLoaders.__init__")  # Two more groups need that class.
    warning = " ".join(texts)
    assert re.search(rf" in {package_of(row.module)} \d+\.\d+", warning) and group.name in stood_aside
    assert all(each.feature in warning for each in GROUPS if each.name in stood_aside)
    for (each, change), old, new in zip(CHANGES, stock, values_now()):
        assert (old is new) == (each.name in stood_aside), change.name


@pytest.mark.parametrize("target", ["_try_get_data", "_FakeLoader"])
def test_what_works_when_workers_cannot_be_patched(stock, fork, tmp_path, target):
    enable_without(next(row for _, row in ROWS if row.target.endswith(target)))
    assert FASTAI_LOADERS in stood_aside and (WORKERS in stood_aside) == (target == "_try_get_data")
    assert pickle.loads(pickle.dumps(TensorImage([1], fps=25))).fps == 25
    assert pickle.loads(pickle.dumps(picklable(lambda i: -i)))(1) == -1
    assert [batch.tolist() for batch in DataLoader(range(4), 2, num_workers=2)] == [[0, 1], [2, 3]]
    block = DataBlock(get_x=lambda i: torch.ones(1), get_y=lambda i: torch.ones(1))
    dls = block.dataloaders(range(10), bs=2, num_workers=2, device="cpu")
    learn = Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss(), path=tmp_path, cbs=PickleCheckCallback())
    with warnings.catch_warnings(), learn.no_logging():
        warnings.simplefilter("error", UserWarning)
        learn.fit(1)
    learn.export()
    assert load_learner(tmp_path / "export.pkl").model.bias == learn.model.bias
    for needs_workers in (lambda: check_pickle(dls), no_workers().__enter__, learn.profile_loader):
        with pytest.raises(RuntimeError, match=f"needs the patches.*{target}"):
            needs_workers()


def test_a_name_that_the_code_of_a_class_no_longer_uses(stock):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="_FakeLoader in fastai .*it has no d"):
        patch.setattr("fastai.data.load._FakeLoader", type("_FakeLoader", (), {}))
        enable_mpfix()


def test_the_import_survives_names_that_it_reads_at_once(tmp_path):
    code = """
        import pickle, sys, warnings, torch
        from torch.utils.data import _utils
        del _utils.worker._worker_loop, _utils.MP_STATUS_CHECK_INTERVAL, torch._utils.ExceptionWrapper
        del _utils.fetch._MapDatasetFetcher, torch.utils.data.dataloader._MultiProcessingDataLoaderIter
        stock = torch.utils.data.DataLoader.__iter__
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            import fastai_mpfix
            from fastai_mpfix import *
        seven = pickle.loads(pickle.dumps(picklable(lambda: 7)))
        print(len(caught), torch.utils.data.DataLoader.__iter__ is stock, seven())
    """
    assert run_script(tmp_path, code).split() == ["1", "True", "7"]


def test_a_later_import_of_the_user_s_never_raises(tmp_path):
    package = tmp_path / "torchdata" / "stateful_dataloader"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").write_text("__version__ = '99.0'")
    (package / "__init__.py").write_text("class StatefulDataLoader: pass")
    code = """
        import warnings, fastai_mpfix
        with warnings.catch_warnings(record=True) as caught:
            from torchdata.stateful_dataloader import StatefulDataLoader
        print(len(caught), caught[0].message)
    """
    said = run_script(tmp_path, code)
    assert (
        said.startswith("1 ") and "torchdata 99.0" in said and "you lose: its workers for torchdata's loader." in said
    )


def test_fastai_2_7_is_refused_each_time_and_nothing_is_patched(tmp_path):
    (tmp_path / "fastai-2.7.19.dist-info").mkdir()
    (tmp_path / "fastai-2.7.19.dist-info" / "METADATA").write_text("Name: fastai\nVersion: 2.7.19\n")
    code = """
        import torch
        for attempt in range(2):
            try: import fastai_mpfix
            except ImportError as error: print(error)
        assert "__copy__" not in vars(torch.Tensor)
    """
    first, second = run_script(tmp_path, code).splitlines()
    assert first == second and "this is 2.7.19" in first and "wrong batches" in first


def test_info_names_the_versions_the_start_method_and_each_group(tmp_path):
    code = """
        import runpy, sys, fastai.data.load
        del fastai.data.load._loaders
        sys.argv[1:], sys.modules["accelerate"] = ["--info"], None  # Without it, `fastai.distributed` raises NameError.
        runpy.run_module("fastai_mpfix", run_name="__main__")
    """
    said = run_script(tmp_path, code)
    states = dict(line.strip().split(": ", 1) for line in said.partition("Patches:\n")[2].splitlines())
    assert f"torch {torch.__version__}" in said and "Start method: " in said and "Accuracy" not in said
    assert list(states) == [group.name for group in GROUPS] and states[WORKERS] == "applied"
    assert states[FASTAI_LOADERS].startswith("not applied") and "_loaders" in states[FASTAI_LOADERS]
