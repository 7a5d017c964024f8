"""What the package decides on systems and devices that the tests may not have, with their behaviour imitated."""

import errno
import linecache
import os
import sys
import threading
import time

import pytest
import torch
from fastai.data.core import Datasets, TfmdDL
from fastai.distributed import DistributedDL
from fastai.learner import Learner, load_learner
from fastcore.imports import noop
from torch.utils.data import DataLoader

from fastai_mpfix import check_pickle, worker_context
from fastai_mpfix.workers.watching.progress import STACK_SIGNAL

from support import Items, eventually, is_running, posix_only, run_script, values

pytestmark = [pytest.mark.timeout(240), pytest.mark.filterwarnings("ignore:load_learner")]


@pytest.fixture
def learn(tmp_path):
    data = Datasets(torch.ones(8, 1), [[noop], [noop]], splits=[range(4), range(4, 8)])
    dls = data.dataloaders(bs=2, num_workers=0, device="cpu")
    return Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss(), path=tmp_path)


def test_load_learner_waits_at_the_barrier_for_the_file(learn, tmp_path, monkeypatch):
    monkeypatch.setattr("fastai.learner.distrib_barrier", learn.export)  # As if rank 0 wrote it meanwhile.
    assert load_learner(tmp_path / "export.pkl").model.bias == learn.model.bias
    with pytest.raises(FileNotFoundError):
        load_learner(tmp_path / "another.pkl")


def refuse(*args, **kwargs):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("call, outcome", [("chmod", refuse), ("replace", refuse), ("access", lambda *_: False)])
def test_an_export_overwrites_wherever_open_can(learn, tmp_path, monkeypatch, call, outcome):
    learn.export()
    torch.nn.init.constant_(learn.model.bias, 7)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, outcome)
        learn.export()
    assert load_learner(tmp_path / "export.pkl").model.bias == 7 and os.listdir(tmp_path) == ["export.pkl"]


def test_an_export_that_cannot_be_put_in_place_is_kept(learn, tmp_path):
    (tmp_path / "export.pkl").mkdir()
    with pytest.raises(OSError, match="is kept as") as caught:
        learn.export()
    (draft,) = tmp_path.glob(".*.tmp")
    assert draft.name in str(caught.value) and load_learner(draft).model.bias == learn.model.bias


def on_macos(dataset, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        return TfmdDL(dataset, device="cpu", **options)


def test_a_distributed_loader_has_the_options_of_the_one_that_it_wraps(spawn, monkeypatch):
    monkeypatch.setattr(DistributedDL, "_broadcast", lambda self, indices, rank: indices)  # It needs CUDA.
    process_ids = Items(lambda i: os.getpid())
    assert torch.cat(list(DistributedDL(on_macos(process_ids, bs=2), 0, 1))).tolist() == [os.getpid()] * 8
    given = DistributedDL(on_macos(process_ids, bs=2, num_workers=2, prefetch_factor=7), 0, 1)
    assert os.getpid() not in torch.cat(list(given)) and given.fake_l.prefetch_factor == 7


class DefaultDeviceIsAGpu(torch.overrides.TorchFunctionMode):
    """Refuses a CPU generator for a tensor that was made with no device, as a GPU's kernels do."""

    last_made = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.random_ and args[0] is self.last_made and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = function(*args, **kwargs)
        if function is torch.empty and kwargs.get("device") is None:
            self.last_made = result
        return result


def test_loops_and_checks_with_a_gpu_as_the_default_device(spawn):
    with DefaultDeviceIsAGpu():
        assert len(list(on_macos(range(8), bs=4))) == 2
        before = torch.get_rng_state()
        assert check_pickle(DataLoader(range(8), 4, num_workers=1)).ok
        assert torch.equal(before, torch.get_rng_state())
        assert check_pickle(TfmdDL(range(8), bs=4, num_workers=1, device="cpu")).ok


@posix_only
def test_a_stray_request_for_a_stack_harms_no_loop(method):
    batches = iter(DataLoader(Items(lambda i: (time.sleep(2.5 * i), os.getpid())[1], 2), num_workers=1))
    threading.Timer(0.3, os.kill, (int(next(batches)), STACK_SIGNAL)).start()
    assert len(list(batches)) == 1


@pytest.mark.parametrize("stamp", [None, 1e9], ids=["newer IPython", "Colab"])
def test_a_worker_s_traceback_has_the_line_of_a_cell(spawn, monkeypatch, stamp):
    cell, name, variables = "def invert(i):\n    return 1 / i\n", "<ipython-input-1-0123456789ab>", {"__name__": "cell"}
    monkeypatch.setitem(linecache.cache, name, (len(cell), stamp, cell.splitlines(keepends=True), name))
    exec(compile(cell, name, "exec"), variables)
    with pytest.raises(ZeroDivisionError) as caught:
        values(Items(variables["invert"]))
    assert "return 1 / i" in str(caught.value.__cause__)


def test_a_crashed_worker_s_child_is_ended_without_waitid(method):
    def start_or_crash(i):
        if i:
            os._exit(1)
        vars(os).pop("waitid", None)
        child = worker_context(method).Process(target=time.sleep, args=(60,))
        child.start()
        return child.pid

    batches = iter(DataLoader(Items(start_or_crash, 2), None, num_workers=1))
    child = next(batches)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        next(batches)
    assert eventually(lambda: not is_running(child), 20)


@posix_only
def test_persistent_workers_see_edits_with_few_descriptors(tmp_path):
    code = """
        import resource, torch, fastai_mpfix
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        torch.multiprocessing.set_sharing_strategy("file_system")  # The only one that macOS has.
        rows = [torch.zeros(1) for _ in range(100)]
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
        dl = torch.utils.data.DataLoader(rows, 100, **options)
        list(dl)
        for row in rows: row += 1
        print(int(list(dl)[0].sum()))
    """
    assert run_script(tmp_path, code).split() == ["100"]


def test_a_view_of_a_table_on_a_device_comes_back_without_the_table(method):
    (column,) = values(Items(lambda i: torch.empty(4, 1000, device="meta")[:, 0], 1))
    assert column.is_meta and column.shape == (4,) and column.stride() == (1,)
