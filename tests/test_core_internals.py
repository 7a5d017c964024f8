"""Each private name of another library has one home, and still exists."""

import ast
import importlib
import io
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from fastai.vision.all import DataBlock, Learner, Transform, patch
from torch.utils.data.datapipes.iter import IterableWrapper

import fastai_mpfix
from fastai_mpfix import disable_mpfix, enable_mpfix
from fastai_mpfix.core import cloudpickle_internals, fastai_internals, plum_internals, torch_internals
from fastai_mpfix.core.origins import type_if_imported
from fastai_mpfix.pickling.by_value import DefinitionPickler
from fastai_mpfix.pickling.handles import HANDLE_RULES

TREES = {
    path: ast.parse(path.read_text(encoding="utf-8")) for path in Path(fastai_mpfix.__file__).parent.rglob("[a-z]*.py")
}
OPTIONAL = ("cachetools", "h5py", "lmdb", "ipykernel", "torchdata", "pydicom")


def private_names(tree):
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = attributes | imported | {text.rpartition(".")[2] for text in texts}
    return {name for name in names if name == "fake_l" or (name.startswith("_") and not name.startswith("__"))}


def test_each_private_name_has_one_home():
    homes = {path: private_names(tree) for path, tree in TREES.items() if path.stem.endswith("_internals")}
    theirs = set().union(*homes.values())
    assert len(homes) == 4 and {"fake_l", "_shutdown_workers", "_pending", "_dynamic_class_reduce"} <= theirs
    for path, tree in TREES.items():
        if path.stem == "old_objects":  # It describes the files of past releases, whose names cannot move.
            continue
        own = {
            node.attr
            for node in ast.walk(tree)
            if isinstance(getattr(node, "ctx", None), ast.Store) and hasattr(node, "attr")
        }
        of_python = {"_shutdown"} if path.stem == "serve" else set()  # `threading` has a name that torch has too.
        assert path in homes or not private_names(tree) & theirs - own - of_python, path


def names_looked_up():
    for tree in TREES.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("type_if_imported", "library_name"):
                if all(isinstance(each, ast.Constant) for each in node.args):
                    yield tuple(each.value for each in node.args)
    yield from ((rule.module, rule.name) for rule in HANDLE_RULES)


def imported(name):
    return pytest.importorskip(name) if name.startswith(OPTIONAL) else importlib.import_module(name)


@pytest.mark.parametrize("module, name", sorted(set(names_looked_up())))
def test_a_name_that_is_looked_up_exists(module, name):
    assert name in vars(imported(module))


def test_a_name_that_has_moved_raises(monkeypatch, tmp_path):
    block = DataBlock(get_x=lambda n: torch.ones(n), get_y=lambda n: torch.ones(n))
    dls = block.dataloaders([1] * 10, bs=2, num_workers=0)
    learn = Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss(), path=tmp_path)
    monkeypatch.delattr("fastai.torch_core.rank_distrib")
    with pytest.raises(ImportError, match="needs fastai.torch_core.rank_distrib"):
        learn.export()
    monkeypatch.setitem(sys.modules, "lmdb", ModuleType("lmdb"))
    assert not isinstance(learn, type_if_imported("lmdb", "Environment"))


def test_torch_s_names():
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert isinstance(iterator, torch_internals.WorkerIterator) and not torch_internals.is_pinning(iterator)
    assert not torch_internals.is_watched_by_sigchld(iterator) and iterator._workers_status == [True]
    torch_internals.forget_persistent_iterator(loader, iterator)
    torch_internals.shut_down(iterator)
    assert iterator._shutdown and loader._iterator is None
    assert "_pin_memory_thread_done_event" in torch_internals.WorkerIterator.__init__.__wrapped__.__code__.co_names
    assert "_worker_info" in torch.utils.data.get_worker_info.__code__.co_names
    pipe, storage = IterableWrapper([]), torch.UntypedStorage(4)
    assert torch_internals.wrapped_datapipe(torch.utils.data.DataLoader(pipe).dataset) is pipe
    assert torch_internals.untyped_storage(torch_internals.typed_storage(storage, torch.int32)) is storage
    assert list(vars(torch.nn.Sequential(torch.nn.ReLU()))[torch_internals.CHILD_MODULES]) == ["0"]


def test_fastai_s_names():
    class Reader:
        def read(self):
            return 1

    @patch
    def read(self: Reader):
        return 2

    @patch(cls_method=True)
    def make(cls: Reader):
        return 3

    assert getattr(Reader(), fastai_internals.SAVED_METHOD_PREFIX + "read")() == 1
    assert type(vars(Reader)["make"]) is fastai_internals.patched_classmethod_type() and vars(Reader)["make"].f(0) == 3
    block = DataBlock(get_x=lambda n: torch.ones(n), get_y=lambda n: torch.ones(n))
    dls = block.dataloaders([1] * 10, bs=2, num_workers=0)
    list(dls.valid)
    assert vars(dls.valid)[fastai_internals.EPOCH_INDICES] == [0, 1] and fastai_internals.CLASS_DOCS in vars(type(dls))
    stand_in = fastai_internals.stand_in_of(dls.valid)
    assert fastai_internals.is_stand_in(stand_in) and fastai_internals.loader_behind(stand_in) is dls.valid
    learn = Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss())
    learn.pred = 1
    fastai_internals.drop_last_batch(learn)
    assert learn.pred is None


def test_plum_s_names():
    class Double(Transform):
        def encodes(self, x: int):
            return 2 * x

    assert plum_internals.dispatcher_behind(Double().encodes.__func__) is Double.encodes
    assert Double()("a") == "a" and len(plum_internals.rules_of(Double.encodes)) == 1
    file = io.BytesIO()
    DefinitionPickler(file).dump(Double.encodes)
    assert pickle.loads(file.getvalue())(Double(), 4) == 8
    assert Double.encodes in plum_internals.dispatcher_type()._instances


def test_a_bound_rule_is_what_plum_makes():
    class Scale(Transform):
        def encodes(self, x: int):
            return self.factor * x

    first, second = Scale(), Scale()
    first.factor, second.factor = 2, 3
    assert [each.encodes(5) for each in (first, second, first)] == [10, 15, 10]
    ours = vars(second.encodes.__func__)
    disable_mpfix()
    try:
        assert ours == vars(second.encodes.__func__)
    finally:
        enable_mpfix()


def test_cloudpickle_s_names():
    function = cloudpickle_internals.function_by_value(DefinitionPickler(io.BytesIO()), lambda: TREES)
    assert function.make is cloudpickle_internals.MAKE_FUNCTION and list(function.slots["__globals__"]) == ["TREES"]
    cls = cloudpickle_internals.class_by_value(type("Options", (), {}))
    assert (cls.make, cls.fill) == (cloudpickle_internals.MAKE_CLASS, cloudpickle_internals.FILL_CLASS)
    assert (
        cloudpickle_internals.is_known_class(cls.arguments) and ModuleType in cloudpickle_internals.builtin_reducers()
    )
