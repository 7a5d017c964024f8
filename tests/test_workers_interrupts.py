"""Ctrl-C at any line, and any death: control returns, and the next loop is right."""

import contextlib
import ctypes
import errno
import gc
import linecache
import multiprocessing
import os
import random
import signal
import socket
import sys
import time

import numpy as np
import pytest
from fastai.data.load import DataLoader as FastaiLoader
from torch.utils.data import DataLoader

from fastai_mpfix import stop_workers
from fastai_mpfix.loaders.loop.iterator import loop_of
from fastai_mpfix.workers.channel import wait_for_any
from fastai_mpfix.workers.pool import pool

from support import METHODS, PIN_WITHOUT_A_GPU, Items, eventually, is_running, posix_only, run_script, values

TRACED = (f"fastai_mpfix{os.sep}", os.path.join("data", "dataloader.py"), os.path.join("fastai", "data", "load.py"))
PATIENCE = 20  # Seconds. It tells a freeze from a return, and measures nothing.


class Interrupter:
    """Notes each line that runs in the package or a loader, and raises `KeyboardInterrupt` as it reaches `target`."""

    def __init__(self, target=None):
        self.target, self.lines, self.process = target, {}, os.getpid()

    def trace(self, frame, event, _):
        path = frame.f_code.co_filename
        if os.getpid() != self.process or not any(part in path for part in TRACED):
            return None
        line = path, frame.f_lineno
        # A tracer can also stop on the way out of a `with` or into an `except`, where no signal is ever handled.
        if event == "line" and not linecache.getline(*line).lstrip().startswith(("with ", "except")):
            self.lines[line] = None
            if line == self.target:
                raise KeyboardInterrupt  # This also ends the tracing.
        return self.trace

    def run(self, action):
        # A tracer, unlike a signal, can raise as an `except` block is left. Python then goes on holding the exception
        # that the block handled, and with it the iterator. A generator has an exception state that ends with it.
        def in_a_generator():
            yield action()

        sys.settrace(self.trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                list(in_a_generator())
        finally:
            sys.settrace(None)
            gc.enable()


class Order:
    """Each epoch has indices of its own."""

    epoch = 0

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 6))


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("kind", ["torch", "persistent", "fastai"])
@pytest.mark.parametrize("method", [each for each in METHODS if each != "spawn"] or METHODS, indirect=True)
def test_ctrl_c_at_each_line_of_a_loop(method, kind, request, monkeypatch):
    ignored = set()  # Python ignores Ctrl-C in a `__del__`. pytest would keep its traceback, and so the iterator.
    monkeypatch.setattr(sys, "unraisablehook", lambda error: ignored.add(error.exc_type))
    order, table, names = Order(), np.ones(20_000), list(map(str, range(1000)))
    dataset = Items(lambda i: np.full(2000, i * table[0] * len(names[0])))
    if kind == "fastai":
        loader = FastaiLoader(dataset, num_workers=2, get_idxs=lambda: list(order))
    else:
        loader = DataLoader(dataset, None, sampler=order, num_workers=2, persistent_workers=kind == "persistent")

    def a_peek_and_an_epoch():
        next(iter(loader))
        order.epoch += 1
        list(loader)

    survey = Interrupter()
    a_peek_and_an_epoch()
    survey.run(a_peek_and_an_epoch)
    lines = sorted(survey.lines)
    assert len(lines) > 200
    if not request.config.getoption("--every-line"):
        starts_dearly = method != "fork" and kind != "persistent"
        lines = random.Random(0).sample(lines, 8 if starts_dearly else 24)
    patience = PATIENCE + 30 * (method == "spawn")  # After an interrupted peek, the epoch may need new workers.
    for line in lines:
        began = time.monotonic()
        Interrupter(line).run(a_peek_and_an_epoch)
        assert time.monotonic() - began < patience, line
        order.epoch += 1
        assert [int(batch[-1]) for batch in loader] == list(order), line
    loader = None
    gc.collect()
    stop_workers()
    assert not pool.on_loan and not pool.idle
    assert ignored <= {KeyboardInterrupt, AttributeError}  # As in stock, for an iterator whose `__init__` never began.


def test_an_iterator_goes_on_after_ctrl_c_while_it_waited(method, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    batches = iter(DataLoader(range(4), None, num_workers=1))
    with monkeypatch.context() as change, pytest.raises(KeyboardInterrupt):
        change.setattr("fastai_mpfix.loaders.loop.loop.wait_for_any", interrupted)
        next(batches)
    assert list(batches) == [0, 1, 2, 3]


@posix_only
@pytest.mark.timeout(60)
def test_a_death_while_another_process_holds_the_pipe(method, tmp_path):
    def crash(_):
        libc = ctypes.PyDLL(None)
        if libc.fork() == 0:  # Behind Python's back, so that the child keeps every descriptor.
            while not (tmp_path / "seen").exists():
                libc.usleep(50_000)
            libc._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    batches = iter(DataLoader(Items(crash, 1), None, num_workers=1))
    (worker,) = batches._workers
    try:
        with pytest.raises(RuntimeError, match=rf"exited unexpectedly.*\(pid {worker.pid}\) is killed by signal: "):
            next(batches)
    finally:
        (tmp_path / "seen").touch()
    assert worker.exitcode == -signal.SIGKILL


@posix_only
@pytest.mark.timeout(60)
def test_a_death_just_after_a_wait_has_ended(method, monkeypatch):
    """torch then asks whether the worker is alive before the loop has seen that it is not."""
    batches = iter(DataLoader(Items(lambda _: time.sleep(600), 1), None, num_workers=1))
    (worker,) = batches._workers
    loop = loop_of(batches)

    def wait_in_vain_once(_):
        monkeypatch.undo()
        worker.kill()
        assert eventually(lambda: not loop.loan.workers[0].is_alive())

    monkeypatch.setattr(loop, "next_result", wait_in_vain_once)
    with pytest.raises(RuntimeError, match=rf"\(pid {worker.pid}\) is killed by signal: "):
        next(batches)


def test_a_death_during_import_with_a_job_that_fills_the_pipe(tmp_path):
    code = """
        import os
        if __name__ == "__mp_main__":
            os._exit(3)
        import torch, fastai_mpfix
        from multiprocessing import connection, reduction
        if os.name == "posix":  # As on Windows, where the parent holds the child's end until the child takes it.
            held = lambda end: (os.dup(end.fileno()), connection.reduce_connection(end))[1]
            reduction.register(connection.Connection, held)
        if __name__ == "__main__":
            for size in (4, 500_000):
                loader = torch.utils.data.DataLoader(list(range(size)), num_workers=1, multiprocessing_context="spawn")
                try: list(loader)
                except RuntimeError as error: print("exit code 3" in str(error))
    """
    assert run_script(tmp_path, code).split() == ["True", "True"]


def test_workers_look_as_torch_s_own_tests_expect(method):
    batches = iter(DataLoader(range(99), None, num_workers=2))
    workers = batches._workers
    workers[0].join(0.01)
    assert [(each.is_alive(), each.exitcode) for each in workers] == [(True, None)] * 2 and next(batches) == 0
    del batches
    assert [(each.is_alive(), each.exitcode) for each in workers] == [(False, 0)] * 2


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_script_that_ends_with_live_iterators_is_silent(tmp_path, pin_memory):
    code = f"""
        import atexit, time, fastai_mpfix
        from torch.utils.data import DataLoader
        def as_torch_2_6_does(worker):
            worker.join(timeout=600)
            if worker.is_alive():
                worker.terminate()
        kept = []
        for method in {METHODS}:
            options = dict(num_workers=1, multiprocessing_context=method, pin_memory={pin_memory}, prefetch_factor=50)
            persistent = DataLoader(range(500), None, persistent_workers=True, **options)
            kept += [persistent, iter(DataLoader(range(500), None, **options))]
            print(list(persistent)[-1], next(kept[-1]), next(iter(persistent)))
            atexit.register(as_torch_2_6_does, persistent._iterator._workers[0])
    """
    line = "('pinned', 499) ('pinned', 0) ('pinned', 0)" if pin_memory else "499 0 0"
    assert run_script(tmp_path, code, prelude=PIN_WITHOUT_A_GPU, quiet=True).splitlines() == [line] * len(METHODS)


def test_errors_and_deaths_pass_the_pin_memory_thread(tmp_path):
    code = """
        import os, threading, fastai_mpfix
        from torch.utils.data import DataLoader
        for fail in (lambda i: 1 / 0, lambda i: os._exit(4)):
            try: list(DataLoader(range(4), None, num_workers=1, pin_memory=True, collate_fn=fail))
            except Exception as error: print(type(error).__name__, "exit code 4" in str(error))
        print(len(list(DataLoader(range(4), None, num_workers=2, pin_memory=True))))
    """
    printed = run_script(tmp_path, code, prelude=PIN_WITHOUT_A_GPU, quiet=True)
    assert printed.splitlines() == ["ZeroDivisionError False", "RuntimeError True", "4"]


def test_a_loop_dropped_while_its_worker_imports(spawn, monkeypatch):
    gc.collect()
    stop_workers()
    monkeypatch.setattr("fastai_mpfix.workers.pool._STOP_SECONDS", 0)
    (pid,) = [worker.pid for worker in iter(DataLoader(range(4), num_workers=1))._workers]
    assert eventually(lambda: not pool.on_loan)
    assert eventually(lambda: not is_running(pid)) and values(range(2)) == [0, 1]


@posix_only
def test_descriptors_that_do_not_fit_yet_are_sent_again(spawn, monkeypatch):
    """macOS answers so when the socket's buffer is nearly full."""
    refusals, send = [OSError(errno.EMSGSIZE, "Message too long")] * 2, socket.send_fds

    def send_or_refuse(*arguments):
        if refusals:
            raise refusals.pop()
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", send_or_refuse)
    table = np.ones(50_000)
    assert values(Items(lambda i: table.sum(), 2)) == [50_000] * 2 and not refusals


def test_waiting_on_more_pipes_than_windows_takes_at_once():
    pipes = [multiprocessing.Pipe() for _ in range(70)]
    readers = [reader for reader, _ in pipes]
    assert wait_for_any(readers, 0.01, most=60) == []
    pipes[66][1].send(1)
    assert wait_for_any(readers, 30, most=60) == [readers[66]]
