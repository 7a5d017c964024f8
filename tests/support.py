"""What the tests share: comparing batches, and running code in other processes."""

import dataclasses
import multiprocessing
import os
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping

import fastcore.parallel
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

# On macOS a program's "fork" gives spawned workers, since fastai sets it without being asked.
METHODS = [each for each in multiprocessing.get_all_start_methods() if (sys.platform, each) != ("darwin", "fork")]
# A fork server's worker is sent the same job as a spawned one, and starts in a fraction of the time.
SPAWNED = "forkserver" if "forkserver" in METHODS and sys.platform != "darwin" else "spawn"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or fork")
needs_fastcore_s_pool = pytest.mark.skipif(
    not hasattr(fastcore.parallel, "ProcessPoolExecutor"), reason="this fastcore has no pool of its own"
)


class Items(Dataset):
    """`count` items, each made by `make(index)`. Keywords become attributes."""

    def __init__(self, make, count=8, **attributes):
        self.make, self.count = make, count
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.make(i)


def plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return torch.detach(tensor)


def assert_same(expected, got):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert plain(got).dtype == plain(expected).dtype
        assert plain(got).shape == plain(expected).shape
        assert plain(got).tolist() == plain(expected).tolist()
        assert_same(vars(expected), vars(got))
    elif isinstance(expected, np.ndarray):
        assert got.dtype == expected.dtype and np.array_equal(got, expected)
    elif isinstance(expected, Mapping):
        assert got.keys() == expected.keys()
        assert_same([expected[key] for key in expected], [got[key] for key in expected])
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for pair in zip(expected, got):
            assert_same(*pair)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(expected), vars(got))
    else:
        assert got == expected


def assert_as_serial(dataset, batch_size=2, **options):
    """Two workers give what no workers give."""
    got = list(DataLoader(dataset, batch_size, num_workers=2, **options))
    assert got
    assert_same(list(DataLoader(dataset, batch_size, **options)), got)


def values(dataset, **options):
    """Each item, as two workers make it."""
    return list(DataLoader(dataset, None, num_workers=2, collate_fn=unchanged, **options))


def unchanged(item):
    return item


def kept(make, count=1):
    """A fastai loader of `Items(make, count)`, whose one worker stays between loops."""
    # Workers import this module, and most of them need no fastai.
    from fastai.data.load import DataLoader as FastaiLoader

    return FastaiLoader(Items(make, count), num_workers=1, persistent_workers=True, create_batch=lambda item: item)


def worker_pids():
    return set(values(Items(lambda i: os.getpid(), 2)))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_family(measure):
    """`measure(process)` for this process and each one below it.

    One that ends meanwhile is left out, since the pool's thread may be ending an earlier test's worker.
    """
    measured = [measure(psutil.Process())]
    for process in psutil.Process().children(recursive=True):
        try:
            measured.append(measure(process))
        except (OSError, psutil.Error):
            if not eventually(lambda pid=process.pid: not is_running(pid), seconds=5):
                raise
    return measured


def open_files(process):
    return process.num_handles() if os.name == "nt" else process.num_fds()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def run_script(folder, code, python=sys.executable, launcher=(), check=True, prelude="", quiet=False):
    """Run `code` as a script in `folder`, and return what it printed. If `quiet`, it may print no error or warning."""
    (folder / "program.py").write_text(prelude + textwrap.dedent(code), encoding="utf-8")
    command = [python, *launcher, "program.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240, stdin=subprocess.DEVNULL)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    assert not (quiet and done.stderr), done.stderr
    return done.stdout


class Kernel:
    """A real Jupyter kernel. `run` is one cell."""

    def __init__(self, folder):
        from jupyter_client.manager import start_new_kernel

        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = {**os.environ, "PATH": path, "MPLBACKEND": "Agg"}
        self.folder = folder
        self.manager, self.client = start_new_kernel(startup_timeout=120, cwd=str(folder), env=environment)

    def run(self, code):
        printed = []

        def collect(message):
            printed.append(message["content"].get("text", ""))

        reply = self.client.execute_interactive(textwrap.dedent(code), timeout=240, output_hook=collect)["content"]
        assert reply["status"] == "ok", re.sub(r"\x1b\[[\d;]*m", "", "\n".join(reply["traceback"]))
        return "".join(printed)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


# A program's first lines, after which `pin_memory=True` starts torch's pin-memory thread on any machine. The thread and
# its queues are real. Only the calls that need an accelerator do nothing.
PIN_WITHOUT_A_GPU = """
import torch, warnings
from torch.utils.data import _utils, dataloader
warnings.filterwarnings("ignore", message=".*pin_memory")
def pinning(iterator, loader, original=dataloader._BaseDataLoaderIter.__init__):
    original(iterator, loader)
    iterator._pin_memory = loader.pin_memory
dataloader._BaseDataLoaderIter.__init__ = pinning
torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
torch.cuda.set_device = torch.accelerator.set_device_index = lambda index: None
_utils.pin_memory.pin_memory = lambda data, device=None: ("pinned", data) if isinstance(data, int) else data
"""
