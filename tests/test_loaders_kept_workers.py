"""`persistent_workers=True` keeps a fastai loader's processes, for its relatives alone."""

import copy
import gc
import importlib
import mimetypes
import multiprocessing
import os
import pickle
import signal
import textwrap
import threading
import warnings

import pandas as pd
import pytest
import torch
from fastai.data.all import DataBlock, DataLoaders, Datasets, IndexSplitter, TfmdDL
from fastai.data.load import DataLoader
from fastai.tabular.all import TabularDataLoaders
from fastai.text.all import BaseTokenizer, TextDataLoaders
from fastai.vision.all import ImageDataLoaders

from fastai_mpfix import check_pickle, enable_mpfix, per_worker, profile_loader, stop_workers
from fastai_mpfix.checks.profiler import profiling
from fastai_mpfix.core import notices
from fastai_mpfix.workers.options import options
from fastai_mpfix.workers.pool import pool

from support import SPAWNED, Items, eventually, is_running, kept, posix_only

pytestmark = [pytest.mark.timeout(200), pytest.mark.usefixtures("spawn")]
KEPT = {"num_workers": 1, "persistent_workers": True}


def pid(_):
    return os.getpid()


def workers_of(dl):
    """The processes that one loop of `dl` has, whatever its items are."""
    before = set(pool.on_loan)
    for _ in dl:
        return {worker.pid for worker in set(pool.on_loan) - before if worker.is_busy}  # Not one that is being ended.


TEXTS = pd.DataFrame({"text": ["a b c d e f g h"] * 16, "label": ["x", "y"] * 8, "number": [1.0, 2.0] * 8})
FACTORIES = {
    "DataBlock": lambda _: DataBlock(splitter=IndexSplitter([0, 1])).dataloaders(range(8), bs=2, **KEPT),
    "Datasets": lambda _: Datasets(range(8), [[abs]], splits=[range(6), [6, 7]]).dataloaders(2, **KEPT),
    "from_dsets": lambda _: DataLoaders.from_dsets(range(6), range(2), bs=2, **KEPT),
    "by hand": lambda _: DataLoaders(DataLoader(range(6), 2, **KEPT), DataLoader(range(2), 2, **KEPT)),
    "from_folder": lambda digits: ImageDataLoaders.from_folder(digits, valid_pct=0.2, **KEPT),
    "tabular": lambda _: TabularDataLoaders.from_df(
        TEXTS, cat_names=[], cont_names=["number"], y_names="number", bs=2, **KEPT
    ),
    "text": lambda _: text_loaders(label_col="label"),
    "language model": lambda _: text_loaders(is_lm=True),
}


def text_loaders(**options):
    from fastai.text.all import Tokenizer

    tokenizer = Tokenizer.from_df("text", tok=BaseTokenizer(), n_workers=0)
    return TextDataLoaders.from_df(TEXTS, text_col="text", tok_tfm=tokenizer, bs=2, seq_len=4, **options, **KEPT)


@pytest.mark.parametrize("factory", FACTORIES)
def test_the_loaders_of_each_factory_share_their_workers(factory, digits):
    dls = FACTORIES[factory](digits)
    first, *others = map(workers_of, [dls.train, dls.valid, dls.train, dls.valid.new()])
    assert len(first) == 1 and others == [first] * 3


def test_a_test_loader_and_a_distributed_one_share_them_too():
    from fastai.distributed import DistributedDL

    dls = FACTORIES["DataBlock"](None)
    distributed = DistributedDL(dls.valid, rank=0, world_size=1)
    distributed._broadcast = lambda indices, rank: indices  # fastai's needs CUDA.
    assert workers_of(dls.train) == workers_of(dls.test_dl([1, 2])) == workers_of(distributed)


def test_it_can_be_set_and_unset_on_loaders_that_exist():
    dls = DataBlock(splitter=IndexSplitter([0, 1])).dataloaders(range(8), bs=2, num_workers=1)
    assert not dls.persistent_workers and workers_of(dls.train) != workers_of(dls.train)
    dls.persistent_workers = True
    (worker,) = workers_of(dls.train)
    assert dls.valid.persistent_workers and workers_of(dls.valid) == {worker}
    dls.persistent_workers = False
    assert not is_running(worker)


def test_an_unrelated_loader_and_a_copy_have_their_own():
    first = kept(pid)
    seen = [*first, *kept(pid), *copy.deepcopy(first), *first]
    assert len(set(seen)) == 3 and seen[0] == seen[-1]
    assert b"fastai_mpfix" not in pickle.dumps(DataLoaders(DataLoader(range(2), **KEPT), DataLoader(range(2))))


def test_each_loop_sends_the_loader_as_it_is_now():
    dl = kept(lambda i: (os.getpid(), "old"))
    ((worker, _),) = dl
    dl.dataset.make = lambda i: (os.getpid(), "new")
    assert list(dl) == [(worker, "new")]


def test_what_an_item_leaves_in_a_module_stays_until_the_program_changes_it(helper):
    module = helper("SEEN = []\ndef item(i): return SEEN.append(i) or len(SEEN)")
    dl = kept(module.item)
    assert [*dl, *dl] == [1, 2]
    module.SEEN += [0] * 10
    assert list(dl) == [11]


def test_a_patch_that_the_program_takes_back_goes():
    dl, original = kept(lambda i: textwrap.dedent(" a")), textwrap.dedent
    textwrap.dedent = lambda text: "patched"
    try:
        assert list(dl) == ["patched"]
    finally:
        textwrap.dedent = original
    assert list(dl) == ["a"]


def test_files_are_written_out_when_each_loop_ends(tmp_path):
    own, appended = per_worker(open, tmp_path / "own", "a"), open(tmp_path / "appended", "a")
    dl = kept(lambda i: own.write("x") + appended.write("x"), 3)
    with appended:
        for loops in (1, 2):
            list(dl)
            assert {path.read_text() for path in tmp_path.iterdir()} == {"xxx" * loops}


def test_a_thread_of_an_item_goes_on_after_the_loop(tmp_path):
    go, done = tmp_path / "go", tmp_path / "done"
    dl = kept(lambda i: threading.Thread(target=lambda: eventually(go.exists) and done.touch()).start() or 1)
    list(dl)
    go.touch()
    assert eventually(done.exists)


def test_they_end_with_their_loaders_when_stopped_and_when_idle(monkeypatch):
    dl = kept(pid)
    (worker,) = dl
    assert is_running(worker) and worker not in [child.pid for child in multiprocessing.active_children()]
    del dl
    gc.collect()
    assert eventually(lambda: not is_running(worker))

    (worker,) = dl = kept(pid)
    monkeypatch.setattr(options, "idle_seconds", 0.2)
    assert eventually(lambda: not is_running(worker))
    monkeypatch.undo()

    (worker,) = dl
    stop_workers()
    assert not is_running(worker)


def test_they_are_replaced_after_a_reload(helper):
    module = helper("import os\ndef item(i): return os.getpid()")
    dl = kept(lambda i: module.item(i))
    first = list(dl)
    importlib.reload(module)
    assert list(dl) != first


@posix_only
def test_they_are_replaced_after_a_crash():
    dl = kept(pid)
    (worker,) = dl
    dl.dataset.make = lambda i: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(dl)
    dl.dataset.make = pid
    assert list(dl) != [worker]


def test_under_fork_each_loop_forks(fork):
    dl = kept(pid)
    assert list(dl) != list(dl)


def test_reuse_workers_keeps_each_loader_s_own():
    def set_up(_):
        mimetypes.add_type("image/scan", ".of-one-loader")

    def loader(**options):
        items = Items(lambda i: (os.getpid(), mimetypes.guess_type("a.of-one-loader")[0]), 1)
        return torch.utils.data.DataLoader(items, None, num_workers=1, **options)

    enable_mpfix(reuse_workers=True)
    try:
        first, second = loader(worker_init_fn=set_up), loader()
        [(worker, kind)] = first
        assert list(first) == [[worker, kind]] and kind == "image/scan" and [kind for _, kind in second] == [None]
    finally:
        enable_mpfix()
    assert not is_running(worker)


def test_a_used_persistent_torch_loader_can_be_copied():
    dl = torch.utils.data.DataLoader(range(4), None, **KEPT)
    assert list(dl) == list(copy.deepcopy(dl)) == list(pickle.loads(pickle.dumps(dl))) == list(dl) == [0, 1, 2, 3]


def test_a_check_leaves_workers_only_to_a_loader_that_keeps_them():
    before = set(pool.idle)
    assert check_pickle(TfmdDL(range(4), bs=2, num_workers=1)).ok and set(pool.idle) <= before
    dl = kept(abs)
    assert check_pickle(dl).ok
    assert workers_of(dl) == {worker.pid for worker in set(pool.idle) - before}


@pytest.mark.true_spawn
def test_slow_starts_are_mentioned_once_and_only_for_a_fastai_loader_that_spawns(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())

    def mentions(dl):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            list(dl)
        return sum("persistent_workers=True" in str(each.message) for each in said)

    plain = torch.utils.data.DataLoader(range(2), num_workers=1)
    assert [mentions(plain) for _ in range(2)] == [0, 0]
    if SPAWNED == "forkserver":
        served = DataLoader(range(2), num_workers=1, multiprocessing_context="forkserver")
        assert [mentions(served) for _ in range(2)] == [0, 0]
    dl = DataLoader(range(2), num_workers=1)
    assert [mentions(dl) for _ in range(3)] == [0, 1, 0]


def test_a_profile_gives_the_arguments_to_pass(monkeypatch):
    monkeypatch.setattr(profiling, "_COUNT_SECONDS", 0.1)
    profile = profile_loader(DataLoader(Items(abs), bs=2, multiprocessing_context=SPAWNED))
    profile.throughput = {0: 10, 2: 100}
    assert profile.arguments == "num_workers=2, persistent_workers=True" and profile.arguments in str(profile)
    profile.throughput = {0: 100, 2: 100}
    assert profile.arguments == "num_workers=0"
