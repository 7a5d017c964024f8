"""A spawned worker sees what a new fork would have seen."""

import collections
import copy
import enum
import gc
import importlib
import os
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import PILImageBW, RegexLabeller, TensorImageBW, ToTensor, defaults, image2tensor, patch
from PIL import Image, ImageFile
from torch.utils.data import DataLoader

from fastai_mpfix import on_worker_start, stop_workers
from fastai_mpfix.jobs.large_data import large_data
from fastai_mpfix.jobs.state import start_hooks as state

from support import Items, assert_as_serial, assert_same, unchanged, values

N = 50_000
LARGE = {
    "list": lambda: list(range(N)),
    "paths": lambda: [Path(f"{i}.png") for i in range(2000)],
    "dict": lambda: dict.fromkeys(range(N), 0),
    "array": lambda: np.zeros(N),
    "strided": lambda: np.zeros(2 * N)[::2],
    "objects": lambda: np.array(["a"] * N, dtype=object),
    "tensor": lambda: torch.zeros(N),
    "nested": lambda: [[0] for _ in range(2000)],
}


@pytest.mark.parametrize("kind", LARGE)
def test_the_parent_s_edits_arrive_and_the_worker_s_do_not(kind, method):
    data = LARGE[kind]()

    def read_then_spoil(i):
        value = repr(data[1500 + i])
        if kind != "tensor":  # A spawned worker shares a tensor, as in stock.
            data[1500 + i] = 99
        return value

    for edit in (None, None, 1, 1.0, True):
        if edit is not None:
            data[1500] = edit
        assert values(Items(read_then_spoil, 2)) == [repr(data[1500]), repr(data[1501])]


def test_a_dataframe_edited_in_place(spawn):
    frame = pd.DataFrame({"level": np.zeros(N), "name": ["a"] * N})
    rows = Items(lambda i: tuple(frame.iloc[i]), 2)
    assert values(rows)[1] == (0, "a")
    frame.loc[1, "level"], frame.loc[1, "name"] = 2.5, "b"
    assert values(rows)[1] == (2.5, "b")


def test_unchanged_data_is_handed_over_once_and_dropped_data_is_forgotten(spawn):
    gc.collect()
    stop_workers()
    dataset = Items(abs, paths=LARGE["paths"]())
    values(dataset)
    (items,) = large_data.snapshots.values()
    values(dataset)
    assert [*large_data.snapshots.values()][0] is items
    del dataset.paths
    values(dataset)
    assert not large_data.snapshots


def test_views_of_one_tensor_stay_views(spawn):
    whole = torch.zeros(N)
    head = whole[:2]
    assert values(Items(lambda i: whole.fill_(7).sum().item() and head.tolist(), 1)) == [[7, 7]]


def test_class_attributes_that_a_worker_sets_are_dropped(spawn):
    class Counter(Items):
        def __getitem__(self, i):
            Counter.calls = getattr(Counter, "calls", 0) + 1
            return Counter.calls

    assert values(Counter(None, 2)) == values(Counter(None, 2)) == [1, 1]


def test_types_made_at_run_time_come_back_as_themselves(method):
    class Planet(enum.Enum):
        EARTH = (6.0, "blue")

        def __init__(self, mass, colour):
            self.colour = colour

    @dataclass(frozen=True)
    class Sample:
        where: Planet
        colour: str

    Pair = collections.namedtuple("Pair", "index sample")
    before = dict(vars(Sample))
    assert_as_serial(Items(lambda i: Pair(i, Sample(Planet.EARTH, Planet.EARTH.colour))), collate_fn=unchanged)
    assert dict(vars(Sample)).items() >= before.items()


def test_indices_of_the_user_s_own_class(method):
    Key = collections.namedtuple("Key", "row")
    assert values(Items(lambda key: isinstance(key, Key) and key.row), sampler=[Key(3), Key(5)]) == [3, 5]


def test_folder_environment_and_library_settings(method, tmp_path, monkeypatch):
    def look(_):
        settings = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, torch.ones(1).dtype, defaults.cpus
        return os.getcwd(), os.environ.get("SITE"), sys.path[0], settings

    before = values(Items(look, 1))
    with monkeypatch.context() as change:
        change.chdir(tmp_path)
        change.setenv("SITE", "north")
        change.syspath_prepend(tmp_path)
        change.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        change.setattr(Image, "MAX_IMAGE_PIXELS", None)
        change.setattr(defaults, "cpus", 77)
        torch.set_default_dtype(torch.float64)
        try:
            assert values(Items(look, 1)) == [look(0)] != before
        finally:
            torch.set_default_dtype(torch.float32)
    assert values(Items(look, 1)) == before


def test_a_patch_comes_and_goes(method, monkeypatch):
    labeller = RegexLabeller(r"([A-Z]+)")
    labels = Items(lambda i: labeller("OAK"), 1)
    with monkeypatch.context() as change:
        change.setattr(RegexLabeller, "__call__", RegexLabeller.__call__)
        change.setattr(RegexLabeller, "_orig___call__", RegexLabeller.__call__, raising=False)

        @patch
        def __call__(self: RegexLabeller, o):
            return self._orig___call__(o).lower()

        assert values(labels) == ["oak"]
    assert values(labels) == ["OAK"]


def test_a_library_function_that_is_replaced(method, monkeypatch):
    original = Image.new
    monkeypatch.setattr(Image, "new", lambda mode, size: original(mode, size, 9))
    assert values(Items(lambda i: Image.new("L", (1, 1)).getpixel((0, 0)), 1)) == [9]


def test_an_added_rule_comes_and_goes(method, monkeypatch):
    pixels = Items(lambda i: ToTensor()(PILImageBW.create(np.zeros((1, 1), np.uint8))).item(), 1)
    with monkeypatch.context() as change:
        change.setattr(ToTensor, "encodes", copy.deepcopy(ToTensor.encodes))

        @ToTensor
        def encodes(self, image: PILImageBW):
            return TensorImageBW(255 - image2tensor(image))

        assert values(pixels) == [255]
    assert values(pixels) == [0]


def test_a_patch_that_cannot_travel_fails_only_if_called(spawn, monkeypatch):
    stream = (i for i in range(9))
    monkeypatch.setattr(RegexLabeller, "peek", lambda self: next(stream), raising=False)
    labeller = RegexLabeller("(a)")
    assert values(Items(lambda i: labeller("a"), 1)) == ["a"]
    with pytest.raises(Exception, match="RegexLabeller.peek.*\n.*generator"):
        values(Items(lambda i: labeller.peek(), 1))


def test_a_collate_rule(method, monkeypatch):
    class Box:
        pass

    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, Box, lambda batch, collate_fn_map: len(batch))
    assert_as_serial(Items(lambda i: Box()))


SETTINGS = """
import dataclasses, functools, sqlite3
GAIN, SIZES, database, is_open = 1, {"side": 1}, None, False
class Options:
    depth = 1
@dataclasses.dataclass
class Config:
    rate: int = 1
config = Config()
def post(x): return x
@functools.cache
def cached(): return GAIN
def connect():
    global database, is_open
    if not is_open: database, is_open = sqlite3.connect(":memory:"), True
    return database
def look(_): return post((GAIN, SIZES["side"], Options.depth, config.rate, cached(), connect() is not None))
"""


@pytest.mark.slow
def test_settings_in_the_user_s_module(spawn, helper):
    module = helper(SETTINGS)
    assert values(Items(module.look, 1)) == [(1, 1, 1, 1, 1, True)]
    module.GAIN, module.SIZES["side"], module.Options.depth, module.config.rate, module.post = 2, 3, 4, 5, list
    assert values(Items(module.look, 1)) == [module.look(0)] == [[2, 3, 4, 5, 2, True]]


@pytest.mark.slow
def test_a_module_that_is_imported_only_as_the_job_runs(spawn, helper):
    module = helper("GAIN = 1")
    module.GAIN, name = 2, module.__name__
    assert values(Items(lambda i: importlib.import_module(name).GAIN, 1)) == [2]


def test_a_module_edited_and_then_reloaded(spawn, helper):
    module = helper("def level(i): return 1")
    assert values(Items(module.level, 1)) == [1]
    helper("def level(i): return 22")
    with pytest.warns(UserWarning, match="edited on disk and not reloaded"):
        values(Items(module.level, 1))
    assert values(Items(importlib.reload(module).level, 1)) == [22]


def test_a_module_made_at_run_time(spawn, monkeypatch):
    module = types.ModuleType("made_here")
    exec("GAIN = 3\ndef level(i): return i * GAIN", vars(module))
    monkeypatch.setitem(sys.modules, "made_here", module)
    assert values(Items(lambda i: module.level(i), 2)) == [0, 3]


def test_on_worker_start(method, monkeypatch):
    monkeypatch.setattr(state, "hooks", {})
    on_worker_start(lambda: os.environ.update(READY="yes"))
    for _ in range(2):
        assert values(Items(lambda i: os.environ.get("READY"), 2)) == ["yes", "yes"]
    assert "READY" not in os.environ
    on_worker_start(lambda: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        values(range(2))


def test_persistent_workers_keep_their_own_copy(method):
    calls = []
    loader = DataLoader(Items(lambda i: calls.append(i) or len(calls), 2), None, num_workers=2, persistent_workers=True)
    assert_same([[1, 1], [2, 2]], [list(loader), list(loader)])


def test_hooks_that_are_named_with_an_underscore_all_stay(monkeypatch):
    monkeypatch.setattr(state, "hooks", {})
    for result in "abb":
        cell = f"@on_worker_start\ndef _(): return {result!r}"
        exec(cell, {"on_worker_start": on_worker_start, "__name__": "__main__"})
    assert [hook() for hook in state.hooks.values()] == ["a", "b"]


def test_hooks_with_one_name(monkeypatch):
    monkeypatch.setattr(state, "hooks", {})
    cell = "for name in {}:\n @on_worker_start\n def set_up(name=name): return name"
    for names in ("'ab'", "'cd'"):
        exec(cell.format(names), {"on_worker_start": on_worker_start, "__name__": "__main__"})
    assert [hook() for hook in state.hooks.values()] == ["c", "d"]
