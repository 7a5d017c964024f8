"""By default a worker lives for one loop, and what its items have started gets to finish."""

import atexit
import decimal
import gzip
import importlib
import io
import logging
import mimetypes
import multiprocessing
import os
import pprint
import subprocess
import sys
import threading
import time
import types
import typing

import numpy as np
import pandas as pd
import psutil
import pytest
from torch.utils.data import DataLoader

from fastai_mpfix import enable_mpfix, per_worker, stop_workers, worker_context
from fastai_mpfix.workers import pool

from support import SPAWNED, Items, eventually, is_running, posix_only, run_script, values, worker_pids

pytestmark = [pytest.mark.timeout(200), pytest.mark.usefixtures("spawn")]
needs_a_server = pytest.mark.skipif(SPAWNED != "forkserver", reason="needs a fork server")


def once(action):
    """The worker's process id, and what `action` gives there."""
    ((pid, result),) = DataLoader([0], None, num_workers=1, collate_fn=lambda _: (os.getpid(), action()))
    return pid, result


@pytest.fixture
def patience(monkeypatch):
    """On a busy machine an interpreter can take longer to exit than a loop waits for it."""
    monkeypatch.setattr(pool, "EXIT_SECONDS", 60)


def test_set_up_behind_a_dataset_s_flag_runs_once_in_each_process():
    class Scans(Items):
        is_ready = False

        def __getitem__(self, i):
            if not self.is_ready:
                mimetypes.add_type("image/scan", f".scan{len(mimetypes.types_map)}")
                self.is_ready = True
            return len([name for name in mimetypes.types_map if name.startswith(".scan")])

    loader = DataLoader(Scans(None, 2), None, num_workers=1)
    assert list(loader) == list(loader) == [1, 1]


@pytest.mark.parametrize("reuse", [True, False])
def test_all_that_a_worker_put_on_a_queue_arrives(reuse):
    messages, got = worker_context().Queue(), []

    def read_slowly():
        for _ in range(100):
            got.append(messages.get(timeout=60))
            time.sleep(0.01)

    def put(i):
        messages.put(bytes(4000))
        return i

    reader = threading.Thread(target=read_slowly)
    reader.start()
    enable_mpfix(reuse_workers=reuse)
    try:
        list(DataLoader(Items(put, 100), 50, num_workers=1))
    finally:
        enable_mpfix()
    reader.join()
    messages.put("still works")
    assert len(got) == 100 and messages.get(timeout=30) == "still works"


def test_a_replayed_script_cleans_up_after_itself(tmp_path):
    code = """
        import os, tempfile, torch, fastai_mpfix
        class Scratch:
            def __init__(self): self.path = tempfile.mkdtemp(dir=os.getcwd())
            def __del__(self, remove=os.rmdir): remove(self.path)
        SCRATCH = Scratch()
        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=lambda i: SCRATCH.path)
            list(torch.utils.data.DataLoader([0], None, **options))
            print(os.path.isdir(SCRATCH.path))
    """
    assert run_script(tmp_path, code).strip() == "True" and os.listdir(tmp_path) == ["program.py"]


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_no_worker_keeps_a_lock_that_its_import_took(helper):
    module = helper("import fcntl\nFILE = open(__file__)\nfcntl.flock(FILE, fcntl.LOCK_SH)\ndef item(): return 1")
    once(module.item)
    module.fcntl.flock(module.FILE, module.fcntl.LOCK_EX | module.fcntl.LOCK_NB)
    module.FILE.close()


@pytest.mark.true_spawn
def test_a_worker_has_ended_when_its_loop_has(method, patience):
    pids = worker_pids()
    assert len(pids) == 2 and not any(map(is_running, pids))


def test_what_one_loader_sets_up_does_not_reach_the_next():
    def third(**options):
        return values(Items(lambda i: float(decimal.Decimal(1) / 3), 1), **options)

    assert third(worker_init_fn=lambda _: setattr(decimal.getcontext(), "prec", 2)) == [0.33]
    assert third() == [1 / 3]


@pytest.mark.true_spawn
def test_exit_handlers_run_before_the_loop_ends(tmp_path, patience):
    def register():
        atexit.register((tmp_path / "first").touch)
        multiprocessing.util.Finalize(None, (tmp_path / "second").touch, exitpriority=1)

    once(register)
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_a_thread_finishes_its_file(method, tmp_path):
    def save(i):
        with open(tmp_path / str(i), "wb") as file:
            for _ in range(5):
                file.write(bytes(100))
                time.sleep(0.1)

    values(Items(lambda i: threading.Thread(target=save, args=(i,)).start(), 4))
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [500] * 4


def test_a_thread_that_outlasts_the_wait_finishes_in_the_background(method, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "EXIT_SECONDS", 0.2)
    go, done = tmp_path / "go", tmp_path / "done"
    pid, _ = once(lambda: threading.Thread(target=lambda: eventually(go.exists) and done.touch()).start())
    assert is_running(pid)
    go.touch()
    assert eventually(done.exists) and eventually(lambda: not is_running(pid))


def test_a_thread_that_never_ends_does_not_keep_its_worker_for_good(method, monkeypatch):
    monkeypatch.setattr(pool, "EXIT_SECONDS", 0.2)
    monkeypatch.setattr(pool, "_FINISH_SECONDS", 0.2)
    pid, _ = once(lambda: threading.Thread(target=time.sleep, args=(600,)).start())
    assert eventually(lambda: not is_running(pid))


def test_a_subprocess_is_left_to_finish(method, tmp_path):
    code = f"import time; time.sleep(2); open({str(tmp_path / 'done')!r}, 'w')"
    once(lambda: subprocess.Popen([sys.executable, "-S", "-c", code]).pid)
    assert eventually((tmp_path / "done").exists)


def test_a_compressed_file_of_a_worker_is_closed(method, tmp_path):
    log = per_worker(gzip.open, tmp_path / "log.gz", "wt")
    once(lambda: log.write("item"))
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"item"


def test_a_copy_s_finalizer_runs_only_for_what_the_worker_has_made(tmp_path):
    class Writer:
        def __init__(self, name):
            self.path, self.pending = tmp_path / name, []

        def __del__(self):
            self.path.write_text(str(self.pending))

    used, unused = Writer("used"), Writer("unused")
    once(lambda: used.pending.append(7) or unused.path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[7]"]


class Queue(typing.NamedTuple):
    waiting: list
    done: list

    def __str__(self):
        return "7" * len(self.done)


ROWS_KEPT = {
    "nested": (lambda: {"train": []}, lambda rows: rows["train"].append(7)),
    "moved": (lambda: Queue([8], []), lambda rows: rows.done.append(rows.waiting.pop())),
    "namespace": (lambda: types.SimpleNamespace(count=0), lambda rows: setattr(rows, "count", 7)),
    "array": (lambda: np.zeros((2, 2)).T, lambda rows: rows.fill(7)),
    "text": (io.StringIO, lambda rows: rows.write("7")),
    "table": (lambda: pd.DataFrame({"loss": [0]}), lambda rows: rows.insert(1, "step", 7)),
}


@pytest.mark.parametrize("make, change", ROWS_KEPT.values(), ids=ROWS_KEPT)
def test_a_finalizer_writes_out_rows_wherever_they_are_kept(tmp_path, make, change):
    def write_out(writer):
        rows = getattr(writer, "rows", None)
        logging.getLogger("rows").debug("writing")
        writer.path.write_text(rows.getvalue() if isinstance(rows, io.StringIO) else str(rows))

    class Base:
        def __del__(self):
            write_out(self)

    class Writer(Base):
        def __init__(self, name):
            self.path, self.rows, self.calls = tmp_path / name, make(), 0

        def __del__(self):
            super().__del__()

    def load():
        change(used.rows)
        unused.calls += 1

    used, unused = Writer("used"), Writer("unused")
    once(load)
    assert {path.name: "7" in path.read_text() for path in tmp_path.iterdir()} == {"used": True}


def as_text(writer):
    return repr(writer)


class Gathered(list):
    def __init__(self, path):
        self.path, self.rows = path, []

    def __repr__(self):
        return str([*self, *self.rows])


class Formats(Gathered):
    def __del__(self):
        self.path.write_text(f"{self}")


class CallsALibrary(Gathered):
    def __del__(self):
        self.path.write_text(pprint.pformat(self))


class CallsAHelper(Gathered):
    def __del__(self):
        self.path.write_text(as_text(self))


class ReadsItsItems(Gathered):
    def __del__(self):
        self.path.write_text(str(self.copy() + self.rows))


@pytest.mark.parametrize("kind", [Formats, CallsALibrary, CallsAHelper, ReadsItsItems])
def test_a_finalizer_that_uses_its_object_whole(tmp_path, kind):
    def load():
        by_attribute.rows.append(7)
        by_item.append(7)
        return len(unused)

    by_attribute, by_item, unused = kind(tmp_path / "attribute"), kind(tmp_path / "item"), kind(tmp_path / "unused")
    once(load)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"attribute": "[7]", "item": "[7]"}


def test_a_finalizer_writes_out_what_its_class_has_gathered(tmp_path):
    class Writer:
        rows = []

        def __del__(self):
            (tmp_path / "rows").write_text(str(self.rows))

    writer = Writer()
    once(lambda: writer.rows.append(7))
    assert (tmp_path / "rows").read_text() == "[7]"


def test_persistent_workers_write_out_their_files_as_the_program_ends(tmp_path):
    code = """
        import torch, fastai_mpfix
        log = fastai_mpfix.per_worker(open, "log", "w")
        options = dict(num_workers=1, persistent_workers=True, collate_fn=lambda x: log.write(x))
        dl = torch.utils.data.DataLoader(["a"], None, **options)
        list(dl)
    """
    run_script(tmp_path, code, quiet=True)
    assert (tmp_path / "log").read_text() == "a"


@posix_only
def test_a_worker_has_the_time_zone_and_the_umask_of_now(monkeypatch):
    def state():
        return time.localtime(0).tm_hour, os.umask(0o077)

    once(int)
    monkeypatch.setenv("TZ", "JST-9")
    before = os.umask(0o027)
    try:
        assert once(state)[1] == (9, 0o027)
    finally:
        os.umask(before)


@needs_a_server
@pytest.mark.stops_the_server
def test_the_fork_server_stays_between_loops_until_it_is_stopped():
    stop_workers()  # An earlier test's open loop would hold its own server.
    server = once(os.getppid)[1]
    time.sleep(1.5)
    assert once(os.getppid)[1] == server
    stop_workers()
    assert not is_running(server)


@needs_a_server
@pytest.mark.stops_the_server
def test_the_fork_server_is_replaced_after_a_reload_and_its_running_loop_goes_on():
    import colorsys

    stop_workers()
    running = iter(DataLoader(Items(lambda i: os.getppid(), 20), None, num_workers=1))
    old = next(running)
    importlib.reload(colorsys)
    assert once(os.getppid)[1] != old
    assert set(running) == {old} and not psutil.pid_exists(old)


@needs_a_server
def test_the_fork_server_imports_quietly_from_the_program_s_path(tmp_path):
    (tmp_path / "own" / "fasttransform").mkdir(parents=True)
    (tmp_path / "own" / "fasttransform" / "__init__.py").write_text("import warnings; warnings.warn('old'); OWN = 1")
    code = """
        import sys, warnings
        sys.path.insert(0, "own")
        with warnings.catch_warnings(record=True): import fasttransform
        import torch, fastai_mpfix
        read = lambda _: sys.modules["fasttransform"].OWN
        options = dict(num_workers=1, collate_fn=read, multiprocessing_context="forkserver")
        print(*torch.utils.data.DataLoader([0], None, **options))
    """
    assert run_script(tmp_path, code, quiet=True).strip() == "1"
