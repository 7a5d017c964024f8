"""Other people's loaders, pools and settings."""

import multiprocessing
import os
import socket

import fastcore.parallel
import pytest
import torch
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from fastai_mpfix import disable_mpfix, enable_mpfix, stop_workers, worker_context

from support import METHODS, Items, needs_fastcore_s_pool, run_script, values


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("persistent", [False, True])
def test_torchdata_s_loader_resumes_each_worker(method, persistent):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    class Counting(torch.utils.data.IterableDataset):
        position = 0

        def __iter__(self):
            while self.position < 4:
                self.position += 1
                yield 10 * torch.utils.data.get_worker_info().id + self.position
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    def loader():
        return stateful.StatefulDataLoader(Counting(), None, num_workers=2, persistent_workers=persistent)

    first, second = loader(), loader()
    batches = iter(first)
    assert [next(batches) for _ in range(3)] == [1, 11, 2]
    second.load_state_dict(first.state_dict())
    assert list(second) == [12, 3, 13, 4, 14] and len(list(second)) == 8
    with pytest.raises(ZeroDivisionError):
        list(stateful.StatefulDataLoader(Items(lambda i: 1 / 0), num_workers=1))


@pytest.mark.filterwarnings("ignore:(Lambda|Local) function")
def test_datapipes(method):
    assert sorted(values(IterableWrapper(range(8)).shuffle().sharding_filter().map(lambda i: -i))) == list(range(-7, 1))
    assert values(SequenceWrapper(range(3)).map(lambda i: 2 * i)) == [0, 2, 4]


@needs_fastcore_s_pool
def test_what_a_pool_s_initializer_sets_up_stays(tmp_path):
    (tmp_path / "shared_state.py").write_text("RANK = None\ndef rank(): return RANK")
    code = """
        import multiprocessing, os, sys, fastai_mpfix, shared_state
        from fastcore.parallel import ProcessPoolExecutor
        MODEL = None
        class Options: depth = 0
        def set_up():
            global MODEL
            os.environ["MY_RANK"], shared_state.RANK, MODEL, Options.depth = "7", 7, "loaded", 7
            os.chdir("..")
            sys.path.append("added")
        def look(_):
            return os.environ.get("MY_RANK"), shared_state.rank(), MODEL, Options.depth, sys.path[-1], os.getcwd()
        multiprocessing.set_start_method("spawn")
        with ProcessPoolExecutor(1, initializer=set_up) as pool:
            print(*pool.submit(look, 0).result(), *next(pool.map(look, [0])))
    """
    assert run_script(tmp_path, code).split() == ["7", "7", "loaded", "7", "added", str(tmp_path.parent)] * 2


@needs_fastcore_s_pool
def test_a_pool_s_own_context_is_left_alone():
    context = multiprocessing.get_context("spawn")
    with fastcore.parallel.ProcessPoolExecutor(1, mp_context=context) as pool:
        assert pool._mp_context is context


def test_a_default_socket_timeout(method):
    socket.setdefaulttimeout(30)
    try:
        sizes = [len(batch) for batch in values(Items(lambda i: torch.zeros(1100 + 900 * i), 300), prefetch_factor=4)]
    finally:
        socket.setdefaulttimeout(None)
    assert sizes == [1100 + 900 * i for i in range(300)]


@pytest.mark.stops_the_server
def test_timeout_does_not_count_a_worker_s_start(spawn):
    stop_workers()
    assert values(range(4), timeout=0.5) == [0, 1, 2, 3]


def test_our_context_works_with_the_patches_off(method):
    disable_mpfix()
    try:
        assert values(Items(lambda i: os.getpid() and i, 2), multiprocessing_context=worker_context()) == [0, 1]
    finally:
        enable_mpfix()


def test_a_plain_torch_program_gets_no_warning_and_no_fastai(tmp_path):
    code = f"""
        import multiprocessing, sys, torch
        from fastai_mpfix import *
        def item(i):
            tensor = torch.ones(2)
            tensor.mean = 0.5
            return "fastai" in sys.modules, len(file.read(1))
        if __name__ == "__main__":
            with open(__file__) as file:
                for method in {sorted(METHODS)}:  # Python warns of a fork once there is a thread: see Limits.
                    options = dict(num_workers=1, multiprocessing_context=method, collate_fn=item)
                    print(*item(0), *next(iter(torch.utils.data.DataLoader([0], None, **options))))
            print(multiprocessing.get_start_method(allow_none=True))
    """
    in_stock_too = ["-W", "ignore:Module globals is missing"]  # From any spawned worker of torch's, on Python 3.15.
    printed = run_script(tmp_path, code, launcher=["-W", "default", *in_stock_too], quiet=True)
    assert printed.splitlines() == ["False 1 False 1"] * len(METHODS) + ["None"]


def test_the_callback_is_fastai_s_whichever_is_imported_first(tmp_path):
    code = """
        from fastai_mpfix import *
        class Strict(PickleCheckCallback): pass
        callback = Strict(strict=True)
        from fastai.callback.core import Callback
        print(isinstance(callback, Callback), callback.name, callback.strict)
    """
    assert run_script(tmp_path, code).split() == ["True", "strict", "True"]


def test_a_test_of_another_name_is_no_main_guard(tmp_path):
    code = """
        import torch, fastai_mpfix
        print("top level")
        if type(torch.nn.ReLU()).__name__ == "ReLU":
            print(list(torch.utils.data.DataLoader(range(2), None, num_workers=1, multiprocessing_context="spawn")))
    """
    assert run_script(tmp_path, code).splitlines() == ["top level", "[0, 1]"]
