import collections
import functools
import html
import os
import pickle
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import DataLoaders, L, TfmdDL, Transform
from torch.utils.data import DataLoader

from fastai_mpfix import PickleCheckError, PickleReport, check_pickle, per_worker, picklable
from fastai_mpfix.report import Problem

from support import Items, values


def running():
    return (i for i in range(9))


def culprits(report, **names):
    return [eval(problem.path, names) for problem in report.problems]


class NeedsArguments:
    def __new__(cls, path):
        return super().__new__(cls)

    def __init__(self, path):
        self.path = path


class Slotted:
    __slots__ = ("link",)


def test_every_culprit_has_a_path_that_leads_to_it(spawn):
    bad = [running() for _ in range(14)]
    slotted, captured, array = Slotted(), bad[5], np.empty((2, 2), object)
    slotted.link, array[1, 0] = bad[4], bad[9]
    tree = {
        "readers": [0, 1, {"left": SimpleNamespace(link=bad[0])}],
        Path("odd key"): (bad[1],),
        "set": {bad[2]},
        "queue": collections.deque([0, bad[3]]),
        "slots": slotted,
        "closure": lambda: captured,
        "partial": functools.partial(print, end=bad[6]),
        "default": collections.defaultdict(list, key=[bad[7]]),
        "frame": pd.DataFrame({"a": [1, 2], "b": ["x", bad[8]]}),
        "array": array,
        "L": L([0, bad[10]]),
        "transform": Transform(lambda x, held=bad[11]: x),
        "class": type("Holder", (), {"shared": bad[12]})(),
        bad[13]: "as a key",
    }
    tree["cycle"] = tree
    report = check_pickle(tree)
    assert sorted(map(id, culprits(report, tree=tree))) == sorted(map(id, bad))
    assert report.problems[0].path == "tree['readers'][2]['left'].link" and "__reduce_ex__" not in str(report)
    assert all(next(each) == 0 for each in bad)


def test_it_follows_getstate_and_reduce(spawn):
    class Drops:
        def __getstate__(self):
            return {}

    class Adds:
        def __getstate__(self):
            return {"made": running()}

    class Refuses:
        def __reduce__(self):
            raise ValueError("not me")

    things = [Drops(), Adds(), Refuses()]
    things[0].stream = running()
    report = check_pickle(things)
    assert [each.path for each in report.problems] == ["things[1].__getstate__()['made']", "things[2]"]
    assert "not me" in report.problems[1].reason


@pytest.mark.parametrize("target", ["workers", "export", "pickle"])
def test_what_dumps_but_does_not_load_is_found_beside_other_faults(spawn, target):
    things = {"fine": [1], "reader": [NeedsArguments("a")], "stream": running()}
    report = check_pickle(things, target)
    assert [each.path for each in report.problems] == ["things['stream']", "things['reader'][0]"]
    assert "missing 1 required" in report.problems[1].reason


def test_a_failing_setstate_and_a_crash(spawn):
    class Brittle:
        def __init__(self):
            self.value = 1

        def __setstate__(self, state):
            raise KeyError("gone")

    class Fatal:
        def __reduce__(self):
            return os._exit, (9,)

    things = [0, Brittle()]
    assert culprits(check_pickle(things), things=things) == things[1:]
    with pytest.raises(PickleCheckError, match=r"dataset\[1\]"):
        values(things)
    assert "exit code 9" in str(check_pickle([Fatal()]))


def test_one_among_a_million_and_many_alike():
    rows = [{"id": i} for i in range(1_000_000)]
    rows[765_432]["guard"] = threading.Lock()
    assert [each.path for each in check_pickle(rows, "pickle").problems] == ["rows[765432]['guard']"]
    locks = [threading.Lock() for _ in range(500)]
    report = check_pickle(locks, "pickle")
    assert culprits(report, locks=locks) == locks and "and 499 more like it" in str(report) and len(str(report)) < 400


def test_nesting_too_deep_is_reported_with_the_other_faults(spawn):
    chain = None
    for _ in range(30_000):
        chain = [chain]
    things = {"chain": chain, "stream": running()}
    deep, stream = check_pickle(things).problems
    assert (deep.path, stream.path) == ("things['chain']", "things['stream']") and "nested too deeply" in deep.reason


def test_the_fixes_work(spawn):
    things = SimpleNamespace(db=sqlite3.connect(":memory:"), rows=running(), f=lambda: 1, reader=NeedsArguments("a"))
    fixes = {each.path: each.fix for each in check_pickle(things, "pickle").problems}
    assert "self.db = per_worker(" in fixes["things.db"] and "per_worker(NeedsArguments" in fixes["things.reader"]
    assert "keep a list" in fixes["things.rows"] and "picklable(" in fixes["things.f"]
    things.db, things.reader = per_worker(sqlite3.connect, ":memory:"), per_worker(NeedsArguments, "a")
    things.rows, things.f = list(things.rows), picklable(things.f)
    assert all(check_pickle(things, target).ok for target in ("pickle", "workers", "export"))


def test_a_library_s_handle_is_reported_as_itself(spawn):
    with ThreadPoolExecutor() as executor:
        dataset = Items(abs, threads=executor)
        (problem,) = check_pickle(dataset).problems
    assert problem.path == "dataset.threads" and problem.fix.endswith("ThreadPoolExecutor)")


def test_loaders_are_named_and_their_batches_come_back(method):
    dls = DataLoaders(
        TfmdDL(Items(abs, source=running()), num_workers=0), DataLoader(Items(lambda i: running()), collate_fn=list)
    )
    paths = [each.path for each in dls.check_pickle().problems]
    assert paths == ["dls.train.dataset.source", "next(iter(dls.valid))[0]"]


def test_a_culprit_that_loaders_share_is_listed_once(spawn):
    shared = running()
    dls = DataLoaders(*[DataLoader(Items(abs, shared=shared, own=running())) for _ in range(2)])
    paths = [each.path for each in dls.check_pickle().problems]
    assert paths == ["dls.train.dataset.shared", "dls.train.dataset.own", "dls.valid.dataset.own"]


def test_notes_and_no_change_to_the_object(spawn, tmp_path):
    (tmp_path / "rows").write_text("abc")
    with open(tmp_path / "rows") as file:
        dataset = Items(
            abs, file=file, rng=random.Random(0), table=torch.zeros(500_000), names=list(map(str, range(9000)))
        )
        loader = DataLoader(dataset, shuffle=True, num_workers=2, generator=torch.Generator())
        states = lambda: (loader.generator.get_state().tolist(), torch.get_rng_state().tolist(), dataset.rng.getstate())  # noqa: E731
        before, report = states(), check_pickle(loader)
        assert report.ok and states() == before and file.tell() == 0 and not dataset.table.is_shared()
    for sentence in ("2 MB is shared", "Largest: loader.dataset.table (2 MB), loader.dataset.names"):
        assert sentence in str(report)
    assert "Reopened in each worker: loader.dataset.file." in report.notes
    assert "Reseeded in each worker: loader.dataset.rng." in report.notes


def test_the_user_s_text_stays_text():
    text = "<img src=x onerror=alert(1)>"
    page = PickleReport([Problem(text, text, text)], notes=[text])._repr_html_()
    assert "<img" not in page and page.count(html.escape(text)) == 4


def test_the_error_pickles_and_a_bad_target_is_refused():
    error = pickle.loads(pickle.dumps(PickleCheckError(PickleReport([Problem("a", "b", "c")]))))
    assert isinstance(error, pickle.PicklingError) and error.report.problems == [Problem("a", "b", "c")]
    with pytest.raises(ValueError, match="target"):
        check_pickle([], "worker")
