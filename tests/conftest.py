import gc
import importlib
import multiprocessing
import os
import sys
import textwrap
import uuid

import pytest

from fastai_mpfix.core import notices  # Importing the package applies the patches.
from fastai_mpfix.workers import fork_server, pool

pytest.register_assert_rewrite("support")

from support import METHODS, SPAWNED  # noqa: E402

os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, where there is no GPU")
    parser.addoption("--every-line", action="store_true", help="interrupt a loop at all its lines, not at a sample")
    parser.addoption("--programs", type=int, default=27, help="how many random programs to compare with stock")
    parser.addoption("--other-python", help="an interpreter of another version, with the package, for exports")


# A new interpreter takes seconds to import torch, so the quick tier has the tests that get by on the fork server.
SLOW_FILES = """
    checks_scan checks_profiler culprits_advice docs exports exports_lasting exports_old gpu jobs_large_data
    jobs_variables loaders_debugging loaders_pools loaders_third_party patches random_programs scripts workers_faults
    workers_interrupts workers_life workers_output
"""
STARTS_AN_INTERPRETER = {"run_script", "subprocess", "kernel", "Kernel", "stop_workers", "disable_mpfix", "reload"}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        is_slow = item.path.stem.removeprefix("test_") in SLOW_FILES.split() or item.get_closest_marker("slow")
        starts_one = STARTS_AN_INTERPRETER.intersection([*item.function.__code__.co_names, *item.fixturenames])
        if not is_slow and not starts_one and not item.get_closest_marker("true_spawn"):
            item.add_marker("quick")


@pytest.fixture(autouse=True, scope="session")
def no_advice_on_speed():
    """Whether a start was slow depends on the machine's load, and tests assert that nothing is said."""
    notices.is_first_time("slow start")


@pytest.fixture(autouse=True, scope="session")
def quick_loops():
    """Spare each of the suite's thousands of loops two costs that come of running under pytest."""
    # Every collection would walk all that the test files have imported.
    gc.collect()
    gc.freeze()
    # Every worker imports a test file, and with it these.
    libraries = ["hypothesis", "psutil", "pytest"]
    preload = fork_server.fastai_modules_to_preload
    if "forkserver" in METHODS:  # fastcore's pools use Python's own server.
        multiprocessing.set_forkserver_preload(["fastai_mpfix", *preload(), *libraries])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fork_server, "fastai_modules_to_preload", lambda: [*preload(), *libraries])
        yield


@pytest.fixture(autouse=True)
def lasting_fork_server(request):
    """`stop_workers` and `disable_mpfix` end the fork server, and the next test would wait for a new one to import."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("stops_the_server"):
            patch.setattr(pool, "stop_server", lambda: None)
        yield


@pytest.fixture(autouse=True, scope="module")
def as_the_only_test_file(request):
    """To the package, every test file is a module of the user's program, whose variables each job would send."""
    others = [name for name in sys.modules if name.startswith("test_") and name != request.module.__name__]
    hidden = {name: sys.modules.pop(name) for name in others}
    gc.collect()  # An iterator that an earlier file has left in a cycle still has its workers.
    yield
    sys.modules.update(hidden)


def _using(method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    yield method
    multiprocessing.set_start_method(before, force=True)


def pytest_generate_tests(metafunc):
    if "method" in metafunc.fixturenames and not any(
        "method" in str(each.args[0]) for each in metafunc.definition.iter_markers("parametrize")
    ):
        has_true_spawn = SPAWNED == "spawn" or metafunc.definition.get_closest_marker("true_spawn")
        metafunc.parametrize("method", [each for each in METHODS if each != "spawn" or has_true_spawn], indirect=True)


@pytest.fixture
def method(request):
    """Each start method in turn, as the program's own. Beside a fork server, spawn needs the mark `true_spawn`."""
    yield from _using(request.param)


@pytest.fixture
def spawn(request):
    """Workers that are sent their job: a fork server's if there is one, unless the test is marked `true_spawn`."""
    yield from _using("spawn" if request.node.get_closest_marker("true_spawn") else SPAWNED)


@pytest.fixture
def fork():
    if "fork" not in METHODS:
        pytest.skip("workers are not forked on this system")
    yield from _using("fork")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    from fastai_mpfix.demo import write_digits

    return write_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = f"helper_{uuid.uuid4().hex}"

    def write(text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    del sys.modules[name]
