"""Each fix of `culprits/advice` and `culprits/factories` is applied to a program that fails, which then works."""

import ctypes
import os
import pickle
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from fastai_mpfix import PickleCheckError, check_pickle, per_worker, picklable

from support import Items, values


def fix_of(obj, target="workers"):
    (problem,) = check_pickle(obj, target).problems
    return problem.fix


def pasted(fix):
    """The code in a fix, which may end with a comment."""
    return fix.partition("make one in each process: ")[2]


HOLDER = """
    {imports}

    class Holder:
        def __init__(self, path):
            self.handle = {made}

        def __len__(self):
            return 2

        def __getitem__(self, i):
            return {used}

        def apply(self, fix):
            exec(fix, globals(), {{"self": self}})
"""
HANDLES = {
    "lock": ("from threading import Lock", "Lock()", "self.handle.locked()"),
    "reentrant lock": ("import threading as th", "th.RLock()", "self.handle.acquire()"),
    "thread-local": ("", "__import__('threading').local()", "hasattr(self.handle, 'a')"),
    "threads": (
        "from concurrent import futures",
        "futures.ThreadPoolExecutor(1)",
        "self.handle.submit(abs, i).result()",
    ),
    "processes": ("import concurrent.futures as cf", "cf.ProcessPoolExecutor(1)", "callable(self.handle.submit)"),
    "text": ("", "open(path, encoding='latin-1')", "(self.handle.seek(0), self.handle.read())[1]"),
    "bytes": ("", "open(path, 'rb')", "(self.handle.seek(0), self.handle.read())[1]"),
    "sqlite": (
        "import sqlite3",
        "sqlite3.connect(f'{path}.db'); self.handle.executescript('create table t(a); insert into t values (7)')",
        "self.handle.execute('select a from t').fetchone()[0]",
    ),
    "h5py": (
        "import h5py",
        "h5py.File(f'{path}.h5', 'w'); self.handle['a'] = [7, 8]; self.handle.close(); "
        "self.handle = h5py.File(f'{path}.h5')",
        "int(self.handle['a'][i])",
    ),
    "cv2": (
        "import cv2",
        "cv2.createCLAHE(3.0, (2, 4))",
        "(self.handle.getClipLimit(), self.handle.getTilesGridSize())",
    ),
}


@pytest.mark.parametrize("kind", HANDLES)
def test_a_line_for_per_worker_needs_nothing_filled_in_or_imported(spawn, helper, tmp_path, kind):
    imports, made, used = HANDLES[kind]
    if kind in ("h5py", "cv2"):
        pytest.importorskip(kind)
    (tmp_path / "data").write_bytes(b"caf\xe9")
    holder = helper(HOLDER.format(imports=imports, made=made, used=used)).Holder(tmp_path / "data")
    expected = [holder[0], holder[1]]
    holder.apply(pasted(fix_of(holder, "pickle")))
    assert check_pickle(holder, "export").ok and values(holder) == expected


@pytest.mark.parametrize("mode", ["w", "wb", "x", "w+", "a"])
def test_the_line_for_a_log_erases_nothing(method, helper, tmp_path, mode):
    line = "b'%d,' % i" if "b" in mode else "f'{i},'"
    made, used = f"open(path, {mode!r})", f"(self.handle.write({line}), self.handle.flush())"
    holder = helper(HOLDER.format(imports="", made=made, used=used)).Holder(tmp_path / "log")
    holder[7]
    holder.apply(pasted(fix_of(holder, "pickle")))
    values(holder), values(holder)
    assert sorted((tmp_path / "log").read_text().split(",")) == ["", "0", "0", "1", "1", "7"]


def test_what_must_be_filled_in_is_said(spawn, helper):
    module = helper("""
        class Reader:
            def __init__(self, path):
                self.path = path

            def __reduce__(self):
                raise TypeError("no")

        class Clips:
            def __init__(self):
                self.reader = Reader("a.mp4")
    """)
    self = module.Clips()
    fix = fix_of(self)
    assert "mend the __getstate__ or __reduce__ of Reader" in fix and "The dots stand for the arguments" in fix
    exec(pasted(fix).replace("...", "'a.mp4'"), vars(module), {"self": self})
    assert check_pickle(self).ok and self.reader.path == "a.mp4"
    del module.Reader.__reduce__
    assert check_pickle(module.Clips(), "export").ok


class Native:
    def __init__(self, size):
        self.pointer = ctypes.pointer(ctypes.c_int(size))


class Window(tuple):
    def __new__(cls, left, right):
        return super().__new__(cls, (left, right))


class Recursive:
    def __init__(self):
        self.data = {"a": 1}

    def __getattr__(self, name):
        return self.data[name]

    def __getstate__(self):
        return vars(self)


class Guarded(Recursive):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.data[name]


class ReducedWindow(Window):
    def __reduce__(self):
        return ReducedWindow, tuple(self)


def local_class():
    class Local:
        pass

    return Local


def uses_module(module):
    return lambda: module.__name__


def imports_module():
    import json

    return json.__name__


def linked(depth):
    node = None
    for _ in range(depth):
        node = Items(node)
    return node


ROWS = {"a": 1}
# The words of a fix, the target, what fails, and what the words make of that.
FIXES = [
    ("or keep a list", "workers", lambda: (i for i in ROWS), lambda: list(ROWS)),
    ("keep list(...) of it", "pickle", ROWS.keys, lambda: list(ROWS.keys())),
    ("holds this pointer in each process", "workers", lambda: Native(1), lambda: per_worker(Native, 1)),
    ("wrap it in picklable", "pickle", lambda: lambda: 1, lambda: picklable(lambda: 1)),
    ("at the top level of a module", "pickle", local_class, lambda: Native),
    ("import the module in the function", "pickle", lambda: Items(abs, tools=pickle), lambda: imports_module),
    ("a __reduce__ that returns (Window,", "workers", lambda: Window(1, 2), lambda: ReducedWindow(1, 2)),
    ("raise AttributeError for names", "workers", Recursive, Guarded),
    ("in a flat list", "workers", lambda: linked(5 * sys.getrecursionlimit()), lambda: [Items(i) for i in range(5000)]),
    ("remove it before the export", "export", lambda: Items(abs, guard=threading.Lock()), lambda: Items(abs)),
]


@pytest.mark.parametrize("words, target, failing, mended", FIXES, ids=[row[0] for row in FIXES])
def test_a_fix_in_words(spawn, words, target, failing, mended):
    assert words in fix_of([failing()], target)
    assert check_pickle([mended()], target).ok


def test_a_module_that_a_worker_cannot_import(spawn, helper, tmp_path):
    module = helper("import os; assert os.path.exists(__file__ + '.ready') or os.getpid() == " + str(os.getpid()))
    assert "make the module importable" in fix_of([uses_module(module)])
    (tmp_path / f"{module.__name__}.py.ready").touch()
    assert check_pickle([uses_module(module)]).ok


def test_a_batch_returns_the_data_itself(spawn):
    with pytest.raises(PickleCheckError, match="return the data itself"):
        values(Items(lambda i: (each for each in range(i)), 2))
    assert values(Items(lambda i: list(range(i)), 2)) == [[], [0]]


def test_a_hook_is_removed():
    model, guard = torch.nn.Linear(1, 1), threading.Lock()
    model.register_forward_hook(lambda *_: guard.release())
    (problem,) = check_pickle(model, "export").problems
    exec(problem.fix.partition(": ")[2])
    assert check_pickle(model, "export").ok and model(torch.ones(1)).shape == (1,)


def test_an_index_that_cannot_be_unpickled_names_the_sampler(method):
    windows = DataLoader(Items(sum), 2, sampler=[Window(1, 2)], num_workers=1)
    with pytest.raises(PickleCheckError, match=r"(?s)windows\.sampler.*a Window.*fix: give Window a __reduce__"):
        list(windows)
    windows.sampler[:] = [(1, (i for i in ROWS))]
    with pytest.raises(PickleCheckError, match=r"(?s)windows\.sampler.*a generator as an index"):
        list(windows)
    windows.sampler[:] = [ReducedWindow(1, 2)]
    assert list(windows) == [3]
