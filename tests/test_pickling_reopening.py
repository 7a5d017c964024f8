"""A reopened handle is the same file with the same options, or is refused."""

import bz2
import contextlib
import gzip
import lzma
import os
import sqlite3
import sys

import numpy as np
import pytest

from fastai_mpfix import PickleCheckError, check_pickle

from support import Items, posix_only, run_script, values

pytestmark = pytest.mark.usefixtures("spawn")
TEXT = b"head\r\na\r\nb\rc\n\n"


def in_a_worker(read):
    return values(Items(lambda i: read(), 1))[0]


@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
@pytest.mark.parametrize("start", [lambda file: 0, lambda file: file.readline(), lambda file: file.read(99)])
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_text_file_keeps_its_line_ends(tmp_path, newline, start, opener):
    with opener(tmp_path / "rows", "wb") as file:
        file.write(TEXT)
    with opener(tmp_path / "rows", "rt", newline=newline, encoding="utf-8") as file:
        start(file)

        def read():
            return file.read(), file.seek(0), file.readlines()

        assert in_a_worker(read) == read()


@pytest.mark.parametrize("newline", [None, "", "\r\n"])
def test_a_log_keeps_its_line_ends_and_its_order(tmp_path, newline):
    with open(tmp_path / "log", "a", newline=newline) as log:
        log.write("\n")
        in_a_worker(lambda: log.write("item\n"))
    end = (os.linesep if newline is None else newline or "\n").encode()
    assert (tmp_path / "log").read_bytes() == end + b"item" + end


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
@pytest.mark.parametrize("header", ["none", "plain", "another stream"])
@pytest.mark.parametrize("already_read", [0, 3, 99])
def test_a_compressed_stream_in_a_file_that_it_was_handed(tmp_path, library, header, already_read):
    before = {"none": b"", "plain": b"HEAD", "another stream": library.compress(b"the first record")}[header]
    (tmp_path / "records").write_bytes(before + library.compress(b"the other record"))
    with open(tmp_path / "records", "rb") as file:
        file.seek(len(before))
        stream = library.open(file)
        stream.read(already_read)
        if before and already_read:
            with pytest.raises(PickleCheckError, match="(?s)part way through its file.*per_worker"):
                in_a_worker(stream.read)
        else:
            assert in_a_worker(stream.read) == b"the other record"[already_read:]
        assert stream.read() == b"the other record"[already_read:]


@pytest.mark.parametrize("already_read", [0, 3])
def test_raw_lzma_keeps_its_filters(tmp_path, already_read):
    options = {"format": lzma.FORMAT_RAW, "filters": [{"id": lzma.FILTER_DELTA}, {"id": lzma.FILTER_LZMA2}]}
    (tmp_path / "raw").write_bytes(lzma.compress(b"one record", **options))
    with lzma.open(tmp_path / "raw", **options) as stream:
        stream.read(already_read)
        assert in_a_worker(stream.read) == b"one record"[already_read:]


@posix_only
@pytest.mark.parametrize("change", ["replaced", "renamed", "deleted"])
def test_a_memory_map_whose_file_has_changed(tmp_path, change):
    np.save(tmp_path / "a.npy", np.zeros(9))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    os.rename(tmp_path / "a.npy", tmp_path / "b.npy") if change == "renamed" else os.remove(tmp_path / "a.npy")
    if change != "deleted":
        np.save(tmp_path / "a.npy", np.ones(9))
    assert in_a_worker(lambda: float(mapped.sum())) == 0


def test_h5py_s_options(tmp_path):
    h5py = pytest.importorskip("h5py")
    h5py.File(tmp_path / "a.h5", "w").close()
    with h5py.File(tmp_path / "a.h5", rdcc_nbytes=1 << 28, rdcc_nslots=10007, locking=False) as file:

        def read():
            access = file.id.get_access_plist()
            return access.get_cache(), access.get_file_locking()

        assert in_a_worker(read) == read()


@pytest.fixture
def connect(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.executescript("create table rows (word); insert into rows values ('Cat'), ('cat')")
    with contextlib.ExitStack() as stack:

        def connect(query="", **options):
            address = f"{(tmp_path / 'a.db').as_uri()}?{query}"
            return stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True, **options)))

        yield connect


def test_sqlite_s_pragmas(connect):
    database = connect()
    database.executescript("pragma case_sensitive_like=1; pragma foreign_keys=1; pragma reverse_unordered_selects=1")
    queries = "select * from rows where word like 'cat'", "select * from rows", "pragma foreign_keys"
    assert in_a_worker(lambda: [database.execute(each).fetchall() for each in queries]) == [
        [("cat",)],
        [("cat",), ("Cat",)],
        [(1,)],
    ]


@pytest.mark.parametrize("query", ["mode=ro", "immutable=1"])
def test_a_read_only_database_stays_so(connect, query):
    database = connect(query)
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        in_a_worker(lambda: database.execute("create table more (n)"))


def test_an_immutable_database_ignores_locks(connect):
    database = connect("immutable=1", timeout=0)
    connect(isolation_level=None).execute("begin exclusive")
    assert in_a_worker(lambda: database.execute("select count(*) from rows").fetchone()) == (2,)


@pytest.mark.parametrize("options", [{}, {"autocommit": False}] if sys.version_info >= (3, 12) else [{}])
def test_only_a_transaction_with_changes_is_refused(connect, options):
    database = connect(**options)
    if not options:
        database.execute("begin")

    def count():
        return database.execute("select count(*) from rows").fetchone()[0], getattr(database, "autocommit", None)

    assert in_a_worker(count) == count()
    database.execute("insert into rows values ('dog')")
    with pytest.raises(PickleCheckError, match="uncommitted"):
        in_a_worker(count)
    database.commit()
    assert in_a_worker(count) == count() and count()[0] == 3


def test_a_replaced_built_in_function_is_refused(connect):
    database = connect()
    database.create_function("lower", 1, str.upper)
    with pytest.raises(PickleCheckError, match=r"its own lower\(\)"):
        in_a_worker(lambda: database)


@posix_only
def test_a_replaced_database_is_refused(connect, tmp_path):
    database = connect()
    (tmp_path / "new").touch()
    os.replace(tmp_path / "new", tmp_path / "a.db")
    with pytest.raises(PickleCheckError, match="replaced"):
        in_a_worker(lambda: database)


def test_no_copy_s_finalizer_runs(tmp_path):
    class Scratch:
        def __init__(self, name):
            self.path = tmp_path / name
            self.path.mkdir()

        def __del__(self):
            self.path.rmdir()

    scratch = Scratch("parent")
    assert in_a_worker(lambda: (scratch.path.name, Scratch("worker").path.name)) == ("parent", "worker")
    assert check_pickle(scratch, "export").ok
    assert scratch.path.exists() and not (tmp_path / "worker").exists()


def test_a_replayed_script_s_own_handles_are_used(tmp_path):
    pytest.importorskip("lmdb")
    code = """
        import sqlite3, lmdb, torch, fastai_mpfix
        STORES = {"main": lmdb.open("store", map_size=1 << 20)}
        DATABASE, TEXT, OTHER, LOG = sqlite3.connect("a.db"), open("program.py"), open("a.db"), open("log", "a")
        DATABASE.create_function("twice", 1, lambda n: 2 * n)

        class Rows:
            def __init__(self): self.store = STORES["main"]
            def __len__(self): return 1
            def __getitem__(self, i):
                LOG.write("x")
                twice, = DATABASE.execute("select twice(4)").fetchone()
                return self.store.stat()["entries"], twice, TEXT.readline().split()[0], OTHER.name

        def main():
            global OTHER
            OTHER = open("program.py")
            TEXT.readline()
            for _ in range(2):
                loader = torch.utils.data.DataLoader(Rows(), None, num_workers=1, multiprocessing_context="spawn")
                print(*next(iter(loader)))
            print(open("log").read())

        if __name__ == "__main__":
            main()
    """
    assert run_script(tmp_path, code).splitlines() == ["0 8 import program.py"] * 2 + ["xx"]
