"""With no num_workers, spawned workers are used only where they pay, and change nothing."""

import collections
import functools
import itertools
import mimetypes
import multiprocessing
import os
import random
import sys
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.learner import Learner
from fastcore.basics import defaults
from torch.utils.data import DataLoader, get_worker_info

from fastai_mpfix import PickleCheckError, enable_mpfix, no_workers, stop_workers
from fastai_mpfix.core import notices
from fastai_mpfix.loaders.pace import pace_of
from fastai_mpfix.loaders.state_watch import StateWatch
from fastai_mpfix.workers import launch
from fastai_mpfix.workers.pool import pool

from support import Items, run_script

pytestmark = [
    pytest.mark.timeout(120),
    pytest.mark.usefixtures("spawn"),
    pytest.mark.skipif(launch.usable_cores() < 2, reason="one core never gets workers that were not asked for"),
]
BATCHES = 20


@pytest.fixture(autouse=True)
def two_workers_and_no_warning_said(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.setattr(defaults, "cpus", 2)


@pytest.fixture
def warm():
    """Two workers that have imported fastai, so that a loop of some length hands over without a wait."""
    assert len(list(TfmdDL(range(4), bs=2, num_workers=2))) == 2


def slowly(make, count=2 * BATCHES, **attributes):
    """Items of 10 ms. Each is `make(index)`."""
    return Items(lambda i: (time.sleep(0.01), make(i))[1], count, **attributes)


def on_macos(dataset, **options):
    """A loader with no count, built where stock would give it no workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        return TfmdDL(dataset, **{"bs": 2, **options})


def where_stock_has_workers(dataset, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "linux")
        return TfmdDL(dataset, **{"bs": 2, **options})


def places(loader):
    """Where each batch of an epoch was made. Its items must be process ids."""
    return ["here" if batch[0] == os.getpid() else "worker" for batch in loader]


def flat(loader):
    return torch.cat(list(loader)).tolist()


def test_short_work_starts_no_process():
    stop_workers()
    loaders = [on_macos(Items(lambda i: (torch.ones(1), torch.ones(1)), 16), device="cpu") for _ in range(2)]
    learn = Learner(DataLoaders(*loaders), torch.nn.Linear(1, 1), torch.nn.MSELoss())
    with learn.no_logging():
        learn.fit(3)
        assert len(learn.get_preds()[0]) == 16
    assert places(on_macos(slowly(lambda i: os.getpid()))) == ["here"] * BATCHES
    assert not pool.idle and not pool.on_loan and not multiprocessing.active_children()


def test_a_long_first_epoch_hands_over_once_workers_are_ready(method):
    if method == "fork":
        assert set(places(where_stock_has_workers(slowly(lambda i: os.getpid())))) == {"worker"}
        return
    stop_workers()
    seen = []
    for indices, processes in on_macos(slowly(lambda i: (i, os.getpid()), 100_000)):
        seen += indices.tolist()
        if processes[0] != os.getpid():
            break
    assert 4 < len(seen) < 100_000 and seen == list(range(len(seen)))


@pytest.mark.parametrize("build", [on_macos, where_stock_has_workers])
def test_later_epochs_use_warm_workers_throughout(warm, build):
    loader = build(slowly(lambda i: os.getpid()))
    first = places(loader)
    assert first[0] == "here" and first[-1] == "worker" and first == sorted(first)
    assert places(loader) == ["worker"] * BATCHES


@pytest.mark.parametrize("build", [on_macos, where_stock_has_workers])
@pytest.mark.parametrize("drop_last", [False, True])
def test_results_depend_on_neither_timing_nor_count(warm, build, drop_last):
    def run(**count):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        own = np.random.default_rng(0)
        items = slowly(lambda i: torch.tensor([i, random.random(), np.random.rand(), torch.rand(()), own.random()]), 41)
        loader = build(items, shuffle=True, drop_last=drop_last, **count)
        epochs = [[(batch.tolist(), torch.rand(()).item()) for batch in loader] for _ in range(2)]
        return pace_of(loader.fake_l).is_proven, (epochs, own.random(), random.random())

    has_handed_over, moving = run()
    with no_workers():
        assert run() == (False, moving) and has_handed_over
    enable_mpfix(same_batches=True)
    try:
        assert run(num_workers=1)[1] == moving
    finally:
        enable_mpfix()


def test_a_look_at_one_batch_does_not_disturb_the_running_epoch(warm):
    loader, seen = on_macos(slowly(abs), shuffle=True), []
    for batch in loader:
        seen += batch.tolist()
        loader.one_batch()
    assert sorted(seen) == list(range(2 * BATCHES)) and pace_of(loader.fake_l).is_proven


def test_a_number_is_obeyed_from_the_first_batch():
    assert places(on_macos(Items(lambda i: os.getpid(), 4), num_workers=1)) == ["worker"] * 2


def noting_in(kind):
    """How to note an index in this kind of state, and how to count the notes."""

    class Tally:
        __slots__ = ("count",)
        of_the_class = 0

    box, tally, calls, counter, entries = SimpleNamespace(count=0), Tally(), 0, itertools.count(), collections.Counter()
    tally.count, flags, cached = 0, torch.zeros(2 * BATCHES), functools.cache(lambda i: i)

    def count_a_call(i):
        nonlocal calls
        calls += 1

    return {
        "attribute": (lambda i: setattr(box, "count", box.count + 1), lambda: box.count),
        "slot": (lambda i: setattr(tally, "count", tally.count + 1), lambda: tally.count),
        "class": (lambda i: setattr(Tally, "of_the_class", Tally.of_the_class + 1), lambda: Tally.of_the_class),
        "closure": (count_a_call, lambda: calls),
        "dict": (lambda i: entries.update([i]), lambda: len(entries)),
        "tensor": (lambda i: flags[i].fill_(1), lambda: flags.sum()),
        "cache": (cached, lambda: cached.cache_info().currsize),
        "count": (lambda i: next(counter), lambda: next(counter)),
    }[kind]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["attribute", "slot", "class", "closure", "dict", "tensor", "cache", "count"])
def test_a_loader_that_changes_state_stays_here_in_silence(warm, kind):
    note, count = noting_in(kind)
    loader = on_macos(slowly(lambda i: (note(i), os.getpid())[1]))
    assert places(loader) == ["here"] * BATCHES and count() == 2 * BATCHES
    assert "changes" in pace_of(loader.fake_l).stays_because


def test_a_rare_change_in_a_worker_is_made_here_instead_or_reported(warm):
    bad_items = []
    loader = on_macos(slowly(lambda i: (bad_items.append(i) if i == 31 else None, os.getpid())[1]))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        first = places(loader)
    assert "worker" in first and first[-1] == "here"
    assert (bad_items, len(said)) in (([31], 0), ([], 1)) and all("bad_items" in str(each.message) for each in said)
    assert places(loader) == ["here"] * BATCHES and bad_items[-1] == 31


def test_where_stock_loses_state_too_it_is_said_once(warm):
    bad_items = []
    loader = where_stock_has_workers(slowly(lambda i: (bad_items.append(i), os.getpid())[1]))
    with pytest.warns(UserWarning, match="changes bad_items.*num_workers=0") as said:
        assert [places(loader)[-1] for _ in range(2)] == ["worker"] * 2
    assert len(said) == 1


def test_the_watch_reads_odd_data_and_sees_an_edit_to_each():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    unchanged = [torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), torch.ones(2).to_sparse(), np.empty((0, 3))]
    unchanged += [torch.ones(2, device="meta"), float("nan"), np.array(["a"], "T" if np.__version__ >= "2" else "U")]
    data = {"strided": np.zeros((4, 4))[:, 1], "objects": np.array([None, None]), "bytes": bytearray(2), "list": [0]}
    data |= {"table": pd.DataFrame({0: [0, 0], "name": ["a", "b"]}), "ordered": collections.OrderedDict()}
    watch = StateWatch([("data", data), ("unchanged", unchanged)], {})
    assert watch.changes() == []
    for each in data.values():
        each[0] = 1
    assert watch.changes() == [f"data[{name!r}]" for name in data]


def test_an_edit_between_batches_is_still_seen(warm):
    settings = {"level": 0}
    levels = []
    for batch in on_macos(slowly(lambda i: settings["level"])):
        levels.append(int(batch[0]))
        settings["level"] += 1
    assert levels == list(range(BATCHES))


@pytest.mark.filterwarnings("error::UserWarning")
def test_set_up_on_first_use_is_no_state(warm):
    from fastai.vision.augment import RandTransform

    class Jitter(RandTransform):
        def before_call(self, item, split_idx):
            super().before_call(item, split_idx)
            self.amount = random.random()

        def encodes(self, x: int):
            return x

    class Reader(Items):
        process = None

        def __getitem__(self, i):
            if self.process != os.getpid():
                self.process, self.file = os.getpid(), open(__file__, "rb")  # noqa: SIM115
            return super().__getitem__(i)

    loader = on_macos(Reader(slowly(lambda i: os.getpid()).make, 2 * BATCHES), after_item=Jitter(p=0.5))
    assert places(loader)[-1] == "worker" and places(loader) == ["worker"] * BATCHES
    loader.dataset.file.close()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("skipped", [1, 7, 31])
def test_a_skipped_item_gives_the_batches_of_no_workers(warm, skipped):
    def unless_skipped(i):
        if i == skipped:
            raise SkipItemException
        return i

    expected = [batch.tolist() for batch in TfmdDL(slowly(unless_skipped), bs=2, num_workers=0)]
    assert [batch.tolist() for batch in on_macos(slowly(unless_skipped))] == expected
    assert sorted(flat(where_stock_has_workers(slowly(unless_skipped)))) == sum(expected, [])


@pytest.mark.filterwarnings("error::UserWarning")
def test_items_that_differ_in_a_worker_stay_here(warm):
    mimetypes.add_type("image/scan", ".scan-of-a-test")  # Set-up that no worker is told of.
    loader = on_macos(slowly(lambda i: int(mimetypes.guess_type("a.scan-of-a-test")[0] is None)))
    assert flat(loader) + flat(loader) == [0] * 4 * BATCHES
    assert "other values" in pace_of(loader.fake_l).stays_because
    stamped = on_macos(slowly(lambda i: time.time_ns()))
    assert len(flat(stamped)) == 2 * BATCHES and not pace_of(stamped.fake_l).stays_because


@pytest.mark.parametrize("build", [on_macos, where_stock_has_workers])
def test_a_loader_that_cannot_reach_workers_stays_and_names_the_culprit_once(warm, build):
    items = slowly(abs, source=(i for i in range(9)))
    loader = build(items)
    with pytest.warns(UserWarning, match=r"(?s)stays at num_workers=0.*\.dataset\.source") as said:
        assert [flat(each) for each in (loader, loader, build(items))] == [list(range(2 * BATCHES))] * 3
    assert len(said) == 1
    with pytest.raises(PickleCheckError):
        list(build(items, num_workers=2))


@pytest.mark.parametrize("fail", [lambda: 1 / 0, lambda: os._exit(3)], ids=["error", "death"])
def test_a_batch_that_fails_only_in_a_worker_is_made_here(warm, fail):
    loader = on_macos(slowly(lambda i: fail() if i == 31 and get_worker_info() else i))
    with pytest.warns(UserWarning, match="workers failed with (ZeroDivisionError|RuntimeError)"):
        assert flat(loader) == list(range(2 * BATCHES))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [on_macos, where_stock_has_workers])
def test_an_error_in_the_data_is_raised_at_its_batch(warm, build):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in build(slowly(lambda i: i + 0 // (i - 31))):
            seen += batch.tolist()
    assert seen == list(range(30))


def test_what_cannot_be_handed_over_is_as_in_stock():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([os.getpid()] * 4)

    assert places(on_macos(Stream())) == ["here"] * 2
    assert set(places(where_stock_has_workers(Stream()))) == {"worker"}
    set_up = {"wif": lambda: None}
    assert places(where_stock_has_workers(Items(lambda i: os.getpid(), 4), **set_up)) == ["worker"] * 2


def test_a_loader_inside_a_worker_stays_there():
    def inner_processes(_):
        return set(flat(TfmdDL(Items(lambda i: os.getpid(), 4), bs=2))) == {os.getpid()}

    assert list(DataLoader([0], None, num_workers=1, collate_fn=inner_processes)) == [True]


LONG_LOOP = """
import multiprocessing, os, sys, time
from fastai.data.core import TfmdDL, TfmdLists
import fastai_mpfix
print("top level")
def item(i):
    time.sleep(0.01)
    return os.getpid()
def reaches_a_worker(batches):
    multiprocessing.set_start_method("spawn", force=True)
    real, sys.platform = sys.platform, "darwin"
    loader = TfmdDL(TfmdLists(range(100_000), [item]), bs=2)
    sys.platform = real
    return any(batch[0] != os.getpid() for _, batch in zip(range(batches), loader))
"""


def test_a_script_that_stock_ran_once_is_not_replayed(tmp_path):
    code = "if __name__ == '__main__': print(reaches_a_worker(50_000))"
    assert run_script(tmp_path, code, prelude=LONG_LOOP).split("\n")[:-1] == ["top level", "True"]


def test_a_daemonic_process_starts_none(tmp_path):
    code = """
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(reaches_a_worker, [50]))
    """
    assert run_script(tmp_path, code, launcher=["-Wignore::FutureWarning"], prelude=LONG_LOOP, quiet=True).endswith(
        "[False]\n"
    )


def test_a_program_may_end_while_workers_are_starting(tmp_path):
    code = "from fastai_mpfix.workers.pool import pool; reaches_a_worker(20); print(len(pool.idle + pool.on_loan) > 0)"
    assert run_script(tmp_path, code, launcher=["-Wignore::FutureWarning"], prelude=LONG_LOOP, quiet=True).endswith(
        "True\n"
    )


def test_workers_that_die_as_they_start_are_given_up(tmp_path):
    code = """
        import warnings
        open("sitecustomize.py", "w").write("import os, sys\\nif 'spawn_main' in str(sys.orig_argv): os._exit(7)")
        os.environ["PYTHONPATH"] = os.getcwd()
        with warnings.catch_warnings(record=True) as said:
            print(reaches_a_worker(200), *[each.message for each in said])
    """
    said = run_script(tmp_path, code, prelude=LONG_LOOP)
    assert "False" in said and said.count("exit code 7") == 1
