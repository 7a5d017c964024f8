"""With no num_workers, a loader has stock's workers. Where stock has none, it gets them between loops, if they pay."""

import collections
import configparser
import functools
import gc
import itertools
import mimetypes
import multiprocessing
import os
import random
import re
import sys
import time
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
from fastai_mpfix.loaders.count import automatic, worker_count
from fastai_mpfix.loaders.count.pace import pace_of
from fastai_mpfix.parent_state.snapshot import Snapshot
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
    """Two workers that have imported fastai, so that a second loop of some length goes to them without a wait."""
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


def epochs(loader, count=2):
    """The places of each epoch's batches."""
    return ["+".join(sorted(set(places(loader)))) for _ in range(count)]


def flat(loader):
    return torch.cat(list(loader)).tolist()


def test_short_work_starts_no_process():
    gc.collect()  # An earlier test's abandoned loop may still have a worker.
    stop_workers()
    loaders = [on_macos(Items(lambda i: (torch.ones(1), torch.ones(1)), 16), device="cpu") for _ in range(2)]
    learn = Learner(DataLoaders(*loaders), torch.nn.Linear(1, 1), torch.nn.MSELoss())
    with learn.no_logging():
        learn.fit(3)
        assert len(learn.get_preds()[0]) == 16
    assert places(on_macos(slowly(lambda i: os.getpid()))) == ["here"] * BATCHES
    assert not pool.idle and not pool.on_loan and not multiprocessing.active_children()


def test_where_stock_has_workers_they_have_its_count_and_seeds_from_the_first_batch(method):
    def run(**count):
        random.seed(0), torch.manual_seed(0)
        items = Items(lambda i: torch.tensor([i, random.random(), get_worker_info().num_workers]))
        return flat(where_stock_has_workers(items, shuffle=True, **count))

    assert run() == run(num_workers=2)


def test_only_as_many_stay_warm_as_fit_in_memory(monkeypatch):
    stop_workers()
    monkeypatch.setattr(worker_count, "free_memory", lambda: 0)
    assert len(set(flat(where_stock_has_workers(Items(lambda i: os.getpid()))))) == 2 and len(pool.idle) == 1


def test_a_long_loop_starts_no_worker_and_the_next_waits_for_them(monkeypatch):
    stop_workers()
    monkeypatch.setattr(launch, "START_SECONDS", 0.1)
    loader = on_macos(slowly(lambda i: os.getpid()))
    assert epochs(loader, 1) == ["here"] and not pool.idle and not pool.on_loan
    assert epochs(loader) == ["worker"] * 2


@pytest.mark.parametrize("batches, then", [(5, "here"), (25, "worker")])
def test_a_long_part_of_a_loop_counts_as_watched(warm, batches, then):
    loader = on_macos(slowly(lambda i: os.getpid(), 60))
    assert set(places(itertools.islice(loader, batches))) == {"here"} and epochs(loader, 1) == [then]


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "made"])
def test_items_that_use_a_device_stay_here(warm, is_held):
    table = torch.ones(2, device="meta") if is_held else None
    make = (lambda i: len(table)) if is_held else (lambda i: torch.ones(1, device="meta"))
    loader = on_macos(slowly(lambda i: (os.getpid(), make(i))))
    assert [{int(batch[0][0]) for batch in loader} for _ in range(2)] == [{os.getpid()}] * 2
    assert "GPU" in pace_of(loader.fake_l).stays_because


def seeded_run(drop_last, **count):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    own = np.random.default_rng(0)
    items = slowly(lambda i: torch.tensor([i, random.random(), np.random.rand(), torch.rand(()), own.random()]), 41)
    loader = on_macos(items, shuffle=True, drop_last=drop_last, **count)
    return [[(batch.tolist(), torch.rand(()).item()) for batch in loader] for _ in range(3)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_draws_are_stock_s_here_and_the_same_in_any_number_of_workers(warm, drop_last, monkeypatch):
    with pytest.warns(UserWarning, match="now loads in workers.*num_workers.*same_batches") as said:
        moved = seeded_run(drop_last)
    stock = seeded_run(drop_last, num_workers=0)
    assert len(said) == 1 and moved[0] == stock[0] and moved[1] != stock[1]
    with no_workers():
        assert seeded_run(drop_last) == stock
    monkeypatch.setattr(automatic, "count_that_fits", lambda wanted: 1)
    assert seeded_run(drop_last) == moved


@pytest.mark.filterwarnings("error::UserWarning")
def test_same_batches_holds_across_the_move(warm):
    enable_mpfix(same_batches=True)
    try:
        assert seeded_run(False) == seeded_run(False, num_workers=1)
    finally:
        enable_mpfix()


def test_a_look_at_one_batch_does_not_disturb_the_running_epoch(warm):
    loader, seen = on_macos(slowly(abs), shuffle=True), []
    for batch in itertools.chain(loader, loader):
        seen += batch.tolist()
        loader.one_batch()
    assert sorted(seen) == sorted(2 * [*range(2 * BATCHES)]) and pace_of(loader.fake_l).has_moved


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
    assert epochs(loader, 1) == ["here"] and count() == 2 * BATCHES and epochs(loader, 1) == ["here"]
    assert "changes" in pace_of(loader.fake_l).stays_because


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_change_that_no_earlier_loop_showed_is_not_lost(warm):
    bad_items, broken = [], set()
    loader = on_macos(slowly(lambda i: (bad_items.append(i) if i in broken else None, os.getpid())[1]))
    assert epochs(loader) == ["here", "worker"]
    broken.add(31)
    assert places(loader)[-1] == "here" and bad_items == [31]
    assert epochs(loader, 1) == ["here"] and bad_items == [31, 31]


@pytest.mark.parametrize("kind", ["a late record", "a library's object", "a file's position"])
def test_the_watch_has_no_blind_spot(warm, kind):
    records, parser = [{"seen": 0} for _ in range(30_000)], configparser.ConfigParser()
    with open(__file__, "rb") as file:
        change = {
            "a late record": lambda i: records[-1].update(seen=i),
            "a library's object": lambda i: parser.read_dict({"DEFAULT": {"last": i}}),
            "a file's position": lambda i: file.read(1),
        }[kind]
        loader = on_macos(slowly(lambda i: (change(i), os.getpid())[1]))
        assert epochs(loader, 1) == ["here"] and "changes" in pace_of(loader.fake_l).stays_because


def test_items_that_write_are_loaded_once(warm, tmp_path):
    def logged(i):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{i}\n")
        return i

    loader = on_macos(slowly(logged))
    assert flat(loader) + flat(loader) == list(map(int, (tmp_path / "log").read_text().split()))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("can_go", [True, False])
def test_an_object_in_a_module_is_never_stale(warm, helper, can_go):
    module = helper(f"""
        import os, time, torch
        MODEL = torch.nn.Linear(1, 1).requires_grad_(False)
        MODEL.source = {"None" if can_go else "(i for i in 'ab')"}
        def item(i): return time.sleep(0.01) or (os.getpid(), MODEL(torch.zeros(1)))
    """)
    loader = on_macos(Items(module.item, 2 * BATCHES))
    for level in (1, 2, 3):
        module.MODEL.bias.fill_(level)
        processes, levels = (torch.cat(column) for column in zip(*loader))
        assert (levels == level).all() and (os.getpid() not in processes) == (can_go and level > 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_where_stock_has_workers_an_edit_stays_in_them():
    rows = np.full(8, 8.0)
    loader = where_stock_has_workers(Items(lambda i: np.divide(rows[i : i + 1], 2, out=rows[i : i + 1]).item()))
    assert flat(loader) == flat(loader) == [4] * 8 and (rows == 8).all()


def test_the_watch_reads_odd_data_and_sees_an_edit_to_each():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    unchanged = [torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), torch.ones(2).to_sparse(), np.empty((0, 3))]
    unchanged += [torch.ones(2, device="meta"), float("nan"), np.array(["a"], "T" if np.__version__ >= "2" else "U")]
    data = {"strided": np.zeros((4, 4))[:, 1], "objects": np.array([None, None]), "bytes": bytearray(2), "list": [0]}
    data |= {"table": pd.DataFrame({0: [0, 0], "name": ["a", "b"]}), "ordered": collections.OrderedDict()}
    watch = Snapshot([("data", data), ("unchanged", unchanged)], {})
    assert watch.changes() == []
    for each in data.values():
        each[0] = 1
    assert watch.changes() == [f"data[{name!r}]" for name in data]


@pytest.mark.parametrize("quiet_epochs", [0, 2])
def test_an_edit_between_batches_is_still_seen(warm, quiet_epochs):
    settings, levels = {"level": 0}, []
    loader = on_macos(slowly(lambda i: settings["level"]))
    epochs(loader, quiet_epochs)
    assert pace_of(loader.fake_l).has_moved == bool(quiet_epochs)
    for batch in itertools.chain(loader, loader):
        levels.append(int(batch[0]))
        settings["level"] += 1
    assert levels == list(range(2 * BATCHES))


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
    with pytest.warns(UserWarning, match="now loads in workers"):
        assert epochs(loader, 3) == ["here", "worker", "worker"]
    loader.dataset.file.close()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("skipped", [1, 7, 31])
def test_a_skipped_item_gives_the_batches_of_no_workers(warm, skipped):
    def unless_skipped(i):
        if i == skipped:
            raise SkipItemException
        return i

    expected = [batch.tolist() for batch in TfmdDL(slowly(unless_skipped), bs=2, num_workers=0)]
    loader = on_macos(slowly(unless_skipped))
    assert [batch.tolist() for batch in itertools.chain(loader, loader)] == 2 * expected
    assert sorted(flat(where_stock_has_workers(slowly(unless_skipped)))) == sum(expected, [])


@pytest.mark.filterwarnings("error::UserWarning")
def test_items_that_differ_in_a_worker_stay_here(warm):
    mimetypes.add_type("image/scan", ".scan-of-a-test")  # Set-up that no worker is told of.
    loader = on_macos(slowly(lambda i: int(mimetypes.guess_type("a.scan-of-a-test")[0] is None)))
    assert flat(loader) + flat(loader) == [0] * 4 * BATCHES
    assert "other values" in pace_of(loader.fake_l).stays_because
    stamped = on_macos(slowly(lambda i: time.time_ns()))
    assert len(flat(stamped) + flat(stamped)) == 4 * BATCHES and pace_of(stamped.fake_l).has_moved


def test_a_loader_that_cannot_reach_workers_stays_and_warns_once_where_stock_would_fail(warm):
    items = slowly(abs, source=(i for i in range(9)))
    loaders = [where_stock_has_workers(items), where_stock_has_workers(items)]
    with pytest.warns(UserWarning, match=r"(?s)stays at num_workers=0.*\.dataset\.source") as said:
        assert [flat(each) for each in 2 * loaders] == [list(range(2 * BATCHES))] * 4
    assert len(said) == 1, [str(each.message) for each in said]
    with pytest.raises(PickleCheckError):
        list(on_macos(items, num_workers=2))


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_can_no_longer_go_comes_back_in_silence(warm):
    loader = on_macos(slowly(lambda i: os.getpid()))
    assert epochs(loader) == ["here", "worker"]
    loader.dataset.source = (i for i in range(9))
    assert epochs(loader, 1) == ["here"] and "generator" in pace_of(loader.fake_l).stays_because


@pytest.mark.parametrize("fail", [lambda: 1 / 0, lambda: os._exit(3)], ids=["error", "death"])
def test_a_batch_that_fails_only_in_a_worker_is_made_here(warm, fail):
    loader = on_macos(slowly(lambda i: fail() if i == 31 and get_worker_info() else i))
    assert flat(loader) == flat(loader) == list(range(2 * BATCHES)) and pace_of(loader.fake_l).has_moved
    assert re.match("ZeroDivisionError|RuntimeError", pace_of(loader.fake_l).stays_because)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [on_macos, where_stock_has_workers])
def test_an_error_in_the_data_is_raised_at_its_batch(warm, build):
    seen, broken = [], [-1]
    loader = build(slowly(lambda i: i + 0 // (i - broken[0])))
    flat(loader)
    broken[0] = 31
    with pytest.raises(ZeroDivisionError):
        for batch in loader:
            seen += batch.tolist()
    assert seen == list(range(30))


def test_what_workers_would_divide_otherwise_is_as_in_stock():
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
def reaches_a_worker(batches, start_seconds=0.1):
    multiprocessing.set_start_method("spawn", force=True)
    fastai_mpfix.workers.launch.START_SECONDS = start_seconds
    real, sys.platform = sys.platform, "darwin"
    loader = TfmdDL(TfmdLists(range(2 * batches), [item]), bs=2)
    sys.platform = real
    return any(batch[0] != os.getpid() for _ in range(2) for batch in loader)
"""


def test_a_script_that_stock_ran_once_is_not_replayed(tmp_path):
    code = "if __name__ == '__main__': print(reaches_a_worker(20))"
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
    code = "from fastai_mpfix.workers.pool import pool; reaches_a_worker(20, 0.6); print(bool(pool._starter))"
    assert run_script(tmp_path, code, launcher=["-Wignore::FutureWarning"], prelude=LONG_LOOP, quiet=True).endswith(
        "True\n"
    )


def test_workers_that_die_as_they_start_are_given_up(tmp_path):
    code = """
        import warnings
        open("sitecustomize.py", "w").write("import os, sys\\nif 'spawn_main' in str(sys.orig_argv): os._exit(7)")
        os.environ["PYTHONPATH"] = os.getcwd()
        with warnings.catch_warnings(record=True) as said:
            print(reaches_a_worker(20), len(said), len(list(TfmdDL(range(4), bs=2))))
        print(*[each.message for each in said])
    """
    said = run_script(tmp_path, code, prelude=LONG_LOOP)
    assert "False 0 2" in said and said.count("exit code 7") == 1


def test_where_stock_has_no_workers_none_is_forked_unasked(fork):
    loader = on_macos(slowly(lambda i: os.getpid()), multiprocessing_context="fork")
    assert epochs(loader, 2) == ["here", "here"]
