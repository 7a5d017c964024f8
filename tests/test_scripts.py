"""Whole programs, each in an interpreter of its own."""

import glob
import json
import os
import socket
import subprocess
import sys

import pytest

from support import METHODS, SPAWNED, eventually, is_running, posix_only, run_script


def test_importing_is_quiet_and_can_be_undone(tmp_path):
    code = """
        import sys, psutil, torch
        before = dict(vars(torch.Tensor))
        from fastai_mpfix import *
        assert not psutil.Process().children()
        assert not [name for name in sys.modules if name.startswith(("fastai.vision", "fastai.text", "fastai.tabular"))]
        assert not {"h5py", "lmdb", "decord"} & sys.modules.keys()
        import fastai.distributed, fastai.text.core, fastai.vision.all as fastai, torchvision.tv_tensors
        import fastai_mpfix
        assert not set(fastai_mpfix.__all__) & set(vars(fastai))
        assert not fastai_mpfix.core.groups.stood_aside and hasattr(fastai.DataBlock, "picklable")
        enable_mpfix()
        fastai.TensorImage([1]).size = 3
        disable_mpfix(); disable_mpfix()
        assert all(vars(torch.Tensor)[name] is before[name] for name in ("__reduce_ex__", "__deepcopy__"))
        assert not {"size", "__copy__"} & vars(torch.Tensor).keys() and "__setattr__" not in vars(fastai.TensorBase)
        assert not hasattr(fastai.Learner, "check_pickle")
        assert "fastai_mpfix" not in fastai.load_learner.__code__.co_filename
        assert fastai.Learner.export.__module__ == "fastai.learner"
        enable_mpfix()
        assert hasattr(fastai.Learner, "check_pickle")
        print("ok")
    """
    assert run_script(tmp_path, code).strip() == "ok"


def test_a_script_with_no_guard_runs_once(tmp_path):
    code = f"""
        import torch
        from fastai_mpfix import worker_context
        print("top level")
        def double(i): return 2 * i
        for method in {METHODS}:
            options = dict(num_workers=1, collate_fn=double, multiprocessing_context=method)
            print(list(torch.utils.data.DataLoader(range(3), None, **options)))
    """
    assert run_script(tmp_path, code).splitlines() == ["top level"] + ["[0, 2, 4]"] * len(METHODS)


def test_a_guarded_script_keeps_its_top_level_set_up(tmp_path):
    code = """
        import mimetypes, sqlite3, torch, fastai_mpfix
        mimetypes.add_type("image/scan", ".scan")
        DATABASE, GAIN = sqlite3.connect(":memory:"), 1

        class Row:
            def __init__(self, i):
                self.values = mimetypes.guess_type("a.scan")[0], DATABASE.execute("select ?", (i * GAIN,)).fetchone()[0]

        def rank(_):
            rows = torch.utils.data.DataLoader(range(2), None, num_workers=1, collate_fn=lambda i: Row(i))
            print([row.values for row in rows])

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("spawn")
            GAIN = 5
            rows = list(torch.utils.data.DataLoader(range(2), None, num_workers=1, collate_fn=Row))
            print([row.values for row in rows if type(row) is Row], flush=True)
            torch.multiprocessing.spawn(rank)
    """
    assert run_script(tmp_path, code).splitlines() == [f"[('image/scan', 0), ('image/scan', {n})]" for n in (5, 1)]


def shared_memory_files():
    """Less the semaphores, which tests that run beside this one make for their own locks."""
    return set(glob.glob("/dev/shm/*")) - set(glob.glob("/dev/shm/sem.*"))


@pytest.mark.parametrize("method", METHODS)
def test_nothing_outlives_a_killed_parent(tmp_path, method):
    (tmp_path / "program.py").write_text(f"""
import os, time, psutil, torch, fastai_mpfix
def item(i):
    time.sleep(600 * (i > 1))
    return torch.zeros(1_000_000)
torch.multiprocessing.set_start_method({method!r})
batches = iter(torch.utils.data.DataLoader(range(4), None, num_workers=2, collate_fn=item))
kept = next(batches), next(batches)
print(os.getpid(), *[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
time.sleep(600)
""")
    before = shared_memory_files()
    with subprocess.Popen(
        [sys.executable, "program.py"], cwd=tmp_path, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL
    ) as parent:
        try:
            pids = list(map(int, parent.stdout.readline().split()))
        finally:
            parent.kill()
    assert len(pids) >= 3 and eventually(lambda: not any(map(is_running, pids)))
    assert eventually(lambda: shared_memory_files() <= before)  # A test beside this one may have a file there just now.


@posix_only
def test_few_descriptors_and_no_shared_memory(tmp_path):
    code = f"""
        import resource, numpy, torch, fastai_mpfix
        from torch.utils.data import DataLoader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for method in {METHODS}:
            options = dict(num_workers=2, multiprocessing_context=method)
            kept = list(DataLoader(range(1000), None, collate_fn=lambda i: torch.full((70_000,), i * 1.0), **options))
            print([int(batch[-1]) for batch in kept] == list(range(1000)))
            many = [torch.full((40_000,), i * 1.0) for i in range(300)]
            print([int(each[0]) for each in DataLoader(many, None, **options)] == list(range(300)))
        fastai_mpfix.stop_workers()
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # No segment can now be made.
        rows = numpy.random.rand(8, 100_000)
        for method in {METHODS[:2]}:
            batches = list(DataLoader(rows, 2, num_workers=1, multiprocessing_context=method))
            print(numpy.array_equal(torch.cat(batches), rows))
    """
    assert run_script(tmp_path, code).split() == ["True"] * (2 * len(METHODS) + 2)


@pytest.mark.skipif(os.name == "nt", reason="torchrun's rendezvous needs libuv, which torch's Windows wheels lack")
def test_two_ranks_see_each_item_once(tmp_path, monkeypatch):
    monkeypatch.setenv("START_METHOD", SPAWNED)
    code = """
        import json, os, torch, torch.distributed as dist
        from fastai_mpfix import *
        from fastai.data.core import TfmdDL
        from fastai.distributed import DistributedDL
        from torch.utils.data import DataLoader, DistributedSampler

        class OnTheCPU(DistributedDL):
            def _broadcast(self, indices, rank):
                indices = torch.tensor(indices)
                dist.broadcast(indices, rank)
                return indices.tolist()

        torch.multiprocessing.set_start_method(os.environ["START_METHOD"])
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimiser = torch.optim.SGD(model.parameters(), 0.3)
        tagged = lambda batch: (torch.tensor(batch), os.getpid())
        sampler, losses = DistributedSampler(range(32)), []
        for epoch in range(3):
            sampler.set_epoch(epoch)
            seen, makers = [], set()
            for items, pid in DataLoader(range(32), 4, sampler=sampler, num_workers=2, collate_fn=tagged):
                x = items[:, None] / 32
                loss = (model(x) - 3 * x).square().mean()
                optimiser.zero_grad(); loss.backward(); optimiser.step()
                seen += items.tolist(); makers.add(pid); losses.append(loss.item())
        shard = OnTheCPU(TfmdDL(list(range(32)), bs=4, shuffle=True, num_workers=2, after_item=lambda i: -i))
        result = dict(seen=seen, makers=list(makers - {os.getpid()}), losses=losses, weight=model.module.weight.item())
        json.dump(result | {"fastai": torch.cat(list(shard)).tolist()}, open(f"{dist.get_rank()}.json", "w"))
        dist.destroy_process_group()
    """

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_script(tmp_path, code, launcher=["-m", "torch.distributed.run", *options])
    one, two = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(one["seen"] + two["seen"]) == list(range(32))
    assert sorted(one["fastai"] + two["fastai"]) == list(range(-31, 1))
    assert len(set(one["makers"] + two["makers"])) == 4
    assert one["weight"] == two["weight"] and one["losses"][-1] < one["losses"][0] / 2


def test_the_demonstration(tmp_path):
    command = [sys.executable, "-m", "fastai_mpfix"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=280, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    assert all(word in done.stdout for word in (b"Accuracy: 9", b"Epoch times", b"torch 2.")) and not os.listdir(
        tmp_path
    )


def test_a_call_parse_script_is_replayed(tmp_path):
    code = """
        import mimetypes, torch, fastai_mpfix
        from fastcore.script import call_parse
        mimetypes.add_type("image/scan", ".scan")
        @call_parse
        def main():
            options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=mimetypes.guess_type)
            print(next(iter(torch.utils.data.DataLoader(["a.scan"], None, **options)))[0])
    """
    assert run_script(tmp_path, code).split() == ["image/scan"]


def test_a_dropped_iterator_ends_its_loop_with_no_collection(tmp_path):
    code = """
        import gc, torch, weakref
        import fastai_mpfix
        if __name__ == "__main__":
            gc.disable()
            batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="spawn"))
            next(batches)
            reference = weakref.ref(batches)
            del batches
            print(reference())
    """
    assert run_script(tmp_path, code).split() == ["None"]
