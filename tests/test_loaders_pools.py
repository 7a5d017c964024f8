"""With no count given, fastcore's pools run where they would in stock."""

import multiprocessing
import os
import sys
import time

import fastai.text.core
import fastcore.parallel
import pytest
from fastai.text.core import tokenize_texts
from fastcore.parallel import parallel

from fastai_mpfix.workers import launch

from support import needs_fastcore_s_pool, posix_only, run_script

pytestmark = [pytest.mark.timeout(180), pytest.mark.skipif(launch.usable_cores() < 2, reason="needs two cores")]
spawns_pools = pytest.mark.skipif(
    sys.platform == "darwin" or not hasattr(fastai.text.core, "_pg_call"), reason="fastai's tokenizers spawn no pool"
)


def processes(rows):
    return {int(row[1]) for row in rows}


def in_a_windows_notebook(function, monkeypatch):
    """Only fastcore and the pools' module are told so, since the rest of the process must go on working."""
    from fastai_mpfix.loaders import pools

    on_windows = type("OnWindows", (), {"platform": "win32", "__getattr__": lambda _, name: getattr(sys, name)})()
    for module in (pools, sys.modules["fastcore.parallel"]):
        monkeypatch.setattr(module, "sys", on_windows)
    monkeypatch.setattr(sys.modules["fastcore.parallel"], "IN_NOTEBOOK", True)
    function.__module__ = "__main__"
    return function


@spawns_pools
def test_a_tokenizer_in_a_windows_notebook_gets_a_pool_only_if_asked(spawn, monkeypatch):
    tok = in_a_windows_notebook(lambda texts: [[text, str(os.getpid())] for text in texts], monkeypatch)
    texts = [f"text{i}" for i in range(20)]
    assert processes(tokenize_texts(texts, rules=[], tok=tok)) == {os.getpid()}
    rows = tokenize_texts(texts, os.cpu_count(), rules=[], tok=tok)
    assert [row[0] for row in rows] == texts and os.getpid() not in processes(rows)


def test_parallel_in_a_windows_notebook(spawn, monkeypatch):
    work = in_a_windows_notebook(lambda i, seconds: (time.sleep(seconds), (8 // i, os.getpid()))[1], monkeypatch)
    assert parallel(work, range(1, 101), seconds=0.02) == [(8 // i, os.getpid()) for i in range(1, 101)]
    assert os.getpid() not in processes(parallel(work, [1], seconds=0, n_workers=1))


@needs_fastcore_s_pool
@pytest.mark.skipif("return_exceptions" not in parallel.__kwdefaults__, reason="this fastcore has no such option")
def test_an_option_that_needs_a_pool_gets_one_there(spawn, monkeypatch):
    results = parallel(in_a_windows_notebook(lambda i: 8 // i, monkeypatch), [1, 2, 0], return_exceptions=True)
    assert results[:2] == [8, 4] and isinstance(results[2], ZeroDivisionError)


def test_bare_processes_stay_off_there(monkeypatch, capsys):
    in_a_windows_notebook(lambda: None, monkeypatch)
    assert not fastcore.parallel.parallelable("n_workers", 2) and "n_workers" in capsys.readouterr().out


def test_work_that_changes_the_notebook_s_objects_stays_there(spawn, monkeypatch):
    seen = []
    parallel(in_a_windows_notebook(lambda i: (time.sleep(0.02), seen.append(i)), monkeypatch), range(60))
    assert seen == list(range(60))


@posix_only
@needs_fastcore_s_pool
def test_on_macos_a_pool_forks_as_in_stock_and_takes_a_lambda(fork, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with fastcore.parallel.ProcessPoolExecutor(1) as executor:
        assert executor.submit(lambda: type(multiprocessing.current_process()).__name__).result() == "ForkProcess"
        assert list(executor.map(abs, [-1])) == [1]


@spawns_pools
def test_the_tokenizers_get_a_pool_where_fastcore_has_none(tmp_path):
    code = """
        import fastcore.parallel as pools, multiprocessing, os
        vars(pools).pop("ProcessPoolExecutor", None)
        pools.__all__ = [name for name in pools.__all__ if name != "ProcessPoolExecutor"]
        from fastai.text.core import tokenize_texts
        import fastai_mpfix
        multiprocessing.set_start_method("spawn", force=True)
        ((text, process),) = tokenize_texts(["a"], 1, rules=[], tok=lambda texts: [[*texts, str(os.getpid())]])
        print(text, int(process) != os.getpid())
    """
    assert run_script(tmp_path, code).split() == ["a", "True"]


@needs_fastcore_s_pool
def test_each_call_sees_its_closure_as_it_is_when_submitted(spawn):
    def count(numbers):
        return sum(number > threshold for number in numbers)

    with fastcore.parallel.ProcessPoolExecutor(1) as executor:
        threshold = 0
        first = executor.submit(count, range(10))
        threshold = 8
        assert (first.result(), executor.submit(count, range(10)).result()) == (9, 1)
