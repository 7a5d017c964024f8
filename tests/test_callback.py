import random
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from fastai.vision.all import Callback, DataLoaders, Datasets, Learner, MSELossFlat, TfmdDL, set_seed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fastai_mpfix import PickleCheckCallback, PickleCheckError, worker_context
from fastai_mpfix.core import notices
from fastai_mpfix.loaders.count import fastai_options

from support import Items


def sample(i):
    return torch.tensor([i / 8])


def learner(dls, path, **options):
    return Learner(dls, torch.nn.Linear(1, 1), MSELossFlat(), path=path, cbs=PickleCheckCallback(**options))


def fastai_loaders(make=sample, workers=2):
    return Datasets(range(16), [[make], [sample]], splits=[range(12), range(12, 16)]).dataloaders(
        4, num_workers=workers
    )


def torch_loaders(dataset, **options):
    return DataLoaders(*[DataLoader(dataset, 4, num_workers=2, **options) for _ in range(2)])


def pairs(**attributes):
    return Items(lambda i: (sample(i), sample(i)), **attributes)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("start", ["lr_find", "fit_one_cycle", "fine_tune"])
def test_it_raises_before_any_step(spawn, tmp_path, start):
    dls = torch_loaders(pairs())
    dls.loaders[1] = DataLoader(pairs(source=(i for i in range(3))), 4, num_workers=2)
    learn = learner(dls, tmp_path)
    before = learn.model.weight.clone()
    with pytest.raises(PickleCheckError) as caught:
        getattr(learn, start)(1)
    assert [each.path for each in caught.value.report.problems] == ["dls.valid.dataset.source"]
    assert str(caught.value).startswith("1 object") and torch.equal(learn.model.weight, before)


def test_a_batch_that_cannot_come_back(method, tmp_path):
    with pytest.raises(PickleCheckError, match="generator"):
        learner(torch_loaders(pairs(), collate_fn=lambda items: (item for item in items)), tmp_path).fit(1)


@pytest.mark.parametrize("build", ["fastai", "torch", "serial"])
def test_it_is_silent_and_changes_no_weight(method, tmp_path, build):
    def trained(is_checked):
        set_seed(0)
        noise = random.Random(0)
        if build == "torch":
            dls = torch_loaders(pairs(), shuffle=True, generator=torch.Generator().manual_seed(1))
        else:
            dls = fastai_loaders(lambda i: sample(i) + noise.random(), workers=2 * (build == "fastai"))
        learn = learner(dls, tmp_path)
        if not is_checked:
            learn.remove_cb(PickleCheckCallback)
        assert not warnings_of(lambda: learn.fine_tune(1))
        return learn.model.weight.item()

    assert trained(True) == trained(False)


def test_under_fork_it_warns_once_or_is_strict(fork, tmp_path):
    learn = learner(torch_loaders(pairs(source=(i for i in range(3)))), tmp_path)
    (message,) = warnings_of(lambda: (learn.fit(1), learn.fit(1)))
    assert "learn.dls.train.dataset.source" in message and "spawn" in message
    with pytest.raises(PickleCheckError):
        learner(learn.dls, tmp_path, strict=True).fit(1)


def test_it_warns_for_export_but_not_for_a_passing_callback(spawn, tmp_path):
    learn, passing = learner(fastai_loaders(workers=0), tmp_path), Callback()
    passing.guard = threading.Lock()
    assert not warnings_of(lambda: learn.fit(1, cbs=passing))
    learn.model.guard = threading.Lock()
    assert not warnings_of(learn.validate)
    assert "learn.model.guard" in warnings_of(lambda: learn.fit(1))[0]


class Stream(IterableDataset):
    def __init__(self, is_shared_out):
        self.is_shared_out = is_shared_out

    def __len__(self):
        return 16

    def __iter__(self):
        share = range(get_worker_info().id, 16, 2) if self.is_shared_out else range(8)
        return ((sample(i), sample(i)) for i in share)


def test_it_warns_of_workers_that_replay_one_stream(method, tmp_path):
    assert not warnings_of(lambda: learner(torch_loaders(Stream(True)), tmp_path).fit(1))
    assert "same stream" in warnings_of(lambda: learner(torch_loaders(Stream(False)), tmp_path).fit(1))[0]


def test_it_warns_of_a_tensor_on_another_device(method, tmp_path):
    learn = learner(torch_loaders(pairs(mean=torch.zeros(1, device="meta"))), tmp_path)
    assert "learn.dls.train.dataset.mean" in warnings_of(lambda: learn.fit(1))[0]


def test_what_can_be_read_only_once_is_not_read(method, tmp_path):
    class FromQueue(Stream):
        def __iter__(self):
            return ((sample(i), sample(i)) for i in iter(lambda: source.get(timeout=30), None))

    source = worker_context().Queue()
    for item in [*range(8), None]:
        source.put(item)
    valid = DataLoader(pairs(), batch_sampler=iter([[0, 1], [2, 3]]), num_workers=1)
    learn = learner(DataLoaders(DataLoader(FromQueue(False), 4, num_workers=1), valid), tmp_path)
    learn.pickle_check.before_fit()
    assert [len(list(loader)) for loader in learn.dls.loaders] == [2, 2]


@pytest.mark.parametrize("bad_item", [0, 11], ids=["in the first batch", "in the last"])
def test_lost_state_is_warned_of_once(method, tmp_path, bad_item):
    bad_items = set()

    def noting(i):
        if i == bad_item and get_worker_info():
            bad_items.add(i)
        return sample(i)

    learn = learner(fastai_loaders(noting), tmp_path, strict=True)
    with pytest.warns(UserWarning, match="Loading changes `bad_items`. .* is lost") as said:
        learn.fit(2)
        learn.fit(1)
    assert len([each for each in said if "bad_items" in str(each.message)]) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_a_torch_dataset_s_cache_is_named_unless_workers_keep_it(method, tmp_path, persistent):
    class Caching(Items):
        def __getitem__(self, i):
            return self.cache.setdefault(i, (sample(i), sample(i)))

    learn = learner(torch_loaders(Caching(None, cache={}), persistent_workers=persistent), tmp_path)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        learn.fit(1)
    assert any("learn.dls.train.dataset.cache" in str(each.message) for each in said) != persistent


def test_a_default_loader_that_cannot_reach_workers(spawn, tmp_path, monkeypatch):
    source = (i for i in range(9))
    learn = learner(fastai_loaders(lambda i: source and sample(i), workers=None), tmp_path)
    monkeypatch.setattr(fastai_options, "sys", SimpleNamespace(platform="linux"))
    with pytest.raises(PickleCheckError, match="generator"):
        learn.fit(1)
    monkeypatch.setattr(fastai_options, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(notices, "_said", set())
    with pytest.warns(UserWarning) as said:
        learn.fit(1)
    assert sum("stays at num_workers=0" in str(each.message) for each in said) == 1


def test_the_check_leaves_no_trace_on_a_library_s_loader(method, tmp_path):
    class Noting(TfmdDL):
        def create_batch(self, items):
            self.last_size = len(items)
            return super().create_batch(items)

    Noting.__module__ = "fastai.some_plugin"
    dls = DataLoaders(*[Noting(pairs(), bs=4, num_workers=2) for _ in range(2)])
    before = [set(vars(dl)) for dl in dls.loaders]
    assert dls.check_pickle().ok and [set(vars(dl)) for dl in dls.loaders] == before
    learn = learner(dls, tmp_path)
    learn.add_cb(Callback(before_epoch=lambda cb: seen.append(hasattr(cb.dls.train, "last_size"))))
    seen = []
    warnings_of(lambda: learn.fit(1))
    assert seen == [False]


def test_an_export_is_loaded_again_only_when_it_holds_a_new_class(spawn, tmp_path):
    class Fragile:
        def __init__(self):
            self.path = str(tmp_path / "loads")

        def __setstate__(self, state):
            with open(state["path"], "a") as file:
                file.write("x")

    class Unloadable(Fragile):
        def __setstate__(self, state):
            raise OSError("no such device")

    learn = learner(fastai_loaders(workers=1), tmp_path)
    learn.extra = Fragile()
    learn.fit(1)  # A first fit leaves objects of new classes on the Learner.
    learn.fit(1)
    (tmp_path / "loads").unlink()
    assert warnings_of(lambda: learn.fit(1)) == []
    assert not (tmp_path / "loads").exists()
    learn.extra = Unloadable()
    (warning,) = warnings_of(lambda: learn.fit(1))
    assert "learn.extra" in warning and "no such device" in warning
