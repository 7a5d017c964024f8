import contextlib
import ctypes
import functools
import gzip
import itertools
import multiprocessing
import sqlite3
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastai_mpfix import PickleCheckError, per_worker, worker_context

from support import Items, assert_as_serial, posix_only, values


@pytest.mark.parametrize(
    "options", [{"mode": "rb"}, {"mode": "rb", "buffering": 0}, {"mode": "r", "encoding": "ascii"}]
)
def test_workers_that_seek_leave_the_parent_s_position(method, tmp_path, options):
    (tmp_path / "rows").write_bytes(b"".join(b"%08d" % i for i in range(9000)))
    with open(tmp_path / "rows", **options) as file:
        file.read(8)
        rows = values(Items(lambda i: (file.seek(8 * 1500 * i), int(file.read(8)))[1], 6))
        assert rows == [0, 1500, 3000, 4500, 6000, 7500]
        assert int(file.read(20_000)[-8:]) == 2500


def test_a_file_opened_for_update_under_fork(fork, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(9)))
    with open(tmp_path / "rows", "r+b") as file:
        assert values(Items(lambda i: (file.seek(2 * i), file.read(1)[0])[1], 4)) == [0, 2, 4, 6]


def test_archives(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for i in range(8):
            archive.writestr(str(i), str(i) * 9000)
    with tarfile.open("a.tgz", "w:gz") as archive:
        archive.add("a.zip")
    np.savez("a.npz", rows=np.arange(8))
    with zipfile.ZipFile("a.zip") as zipped, tarfile.open("a.tgz") as tarred, np.load("a.npz") as arrays:
        monkeypatch.chdir(tmp_path.parent)
        assert_as_serial(Items(lambda i: (zipped.read(str(i)), tarred.extractfile("a.zip").read(), arrays["rows"][i])))


def test_gzip_text_and_closed_files(spawn, tmp_path):
    with gzip.open(tmp_path / "a.gz", "wt") as closed:
        closed.write("one\ntwo\n")
    with gzip.open(tmp_path / "a.gz", "rt") as text:
        text.readline()
        assert values(Items(lambda i: (text.readline(), closed.closed), 2)) == [("two\n", True)] * 2


def test_a_memory_map_is_mapped_again(spawn, tmp_path):
    whole = np.memmap(tmp_path / "rows", np.int32, "w+", shape=(8, 4))
    whole[:] = np.arange(32).reshape(8, 4)
    part = whole[::-1, 1:]
    assert values(Items(lambda i: (part[i].tolist(), part.filename), 2)) == [
        (part[i].tolist(), whole.filename) for i in (0, 1)
    ]


def test_h5py(method, tmp_path):
    h5py = pytest.importorskip("h5py")
    for gain in (1, 2):  # Writing again shows that idle workers have let go of the file.
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["run/signal"] = np.arange(8) * gain
        with h5py.File(tmp_path / "a.h5") as file:
            assert_as_serial(Items(lambda i, signal=file["run/signal"], file=file: (signal[i], file["run/signal"][i])))


def test_lmdb(method, tmp_path):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"key", b"value")
    with lmdb.open(str(tmp_path), readonly=True, lock=False) as environment:
        for _ in range(2):
            assert_as_serial(Items(lambda i: environment.begin().get(b"key")))


def test_sqlite_keeps_its_settings(method, tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "SHOUT", lambda data: data.decode().upper())
    with contextlib.closing(sqlite3.connect(tmp_path / "a b.db", detect_types=sqlite3.PARSE_DECLTYPES)) as database:
        database.executescript("create table rows (word shout); insert into rows values ('hi');")
        database.row_factory = sqlite3.Row
        cursor = database.cursor()
        assert values(Items(lambda i: cursor.execute("select * from rows").fetchone()["word"], 2)) == ["HI", "HI"]


def test_locks_caches_and_iterators(spawn):
    lock, local, spent = threading.Lock(), threading.local(), (i for i in ())
    cached, counter, nones = functools.lru_cache(8)(lambda i: i), itertools.count(5), itertools.cycle([None])
    list(spent), cached(0), lock.acquire()

    def look(i):
        return lock.locked(), vars(local), list(spent), cached.cache_info().currsize, next(counter), next(nones)

    assert values(Items(look, 1)) == [(False, {}, [], 0, 5, None)]


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda path: (i for i in range(9)), "running generator"),
        (lambda path: ctypes.pointer(ctypes.c_int()), "native pointer"),
        (lambda path: sqlite3.connect(":memory:"), "in-memory"),
        (lambda path: open(path, "r+"), "open for writing"),
    ],
)
def test_what_has_no_safe_copy_is_refused(spawn, tmp_path, make, reason):
    (tmp_path / "precious").write_text("kept")
    loader = DataLoader(Items(abs, source=[make(tmp_path / "precious")]), num_workers=2)
    with pytest.raises(PickleCheckError, match=reason) as caught:
        iter(loader)
    assert [problem.path for problem in caught.value.report.problems] == ["loader.dataset.source[0]"]
    assert (tmp_path / "precious").read_text() == "kept"


def test_per_worker(method):
    class Reader:
        def __init__(self, gain):
            self.gain, self.frames, self.owner = gain, (i for i in range(9)), multiprocessing.current_process().pid

        def __getitem__(self, i):
            return i * self.gain, self.owner == multiprocessing.current_process().pid

    reader = per_worker(Reader, gain=2)
    reader.gain = 3
    assert values(Items(lambda i: reader[i], 3)) == [(0, True), (3, True), (6, True)]
    with pytest.raises(TypeError, match="factory"):
        per_worker("video.mp4")


def test_shared_objects_stay_shared(method):
    context = worker_context()
    count, messages, hits = context.Value("i", 0), context.Queue(), torch.zeros(4).share_memory_()

    def touch(i):
        with count.get_lock():
            count.value += 1
        hits[i] += 1
        messages.put(i)
        return i

    for _ in range(2):
        values(Items(touch, 4))
    assert count.value == 8 and hits.tolist() == [2] * 4
    assert sorted(messages.get(timeout=30) for _ in range(8)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_manager_s_proxy_stays_shared(spawn):
    with multiprocessing.Manager() as manager:
        seen = manager.dict()
        values(Items(lambda i: seen.setdefault(i, i), 4))
        assert sorted(seen.keys()) == [0, 1, 2, 3]


@posix_only
def test_a_lock_from_the_fork_context_is_named(spawn):
    loader = DataLoader(Items(abs, count_so_far=multiprocessing.get_context("fork").Value("i")), num_workers=2)
    with pytest.raises(PickleCheckError, match=r"(?s)loader.dataset.count_so_far\n.*fork context.*worker_context"):
        iter(loader)
