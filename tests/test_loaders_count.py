import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL

from fastai_mpfix.core.memory.system_memory import free_memory


def counts(dls):
    return [getattr(dl, "fake_l", dl).num_workers for dl in dls.loaders]


@pytest.mark.parametrize("count", [0, 1, 4])
def test_writing_back_what_was_read_changes_nothing(count):
    dl = TfmdDL(range(8), bs=2, num_workers=count)
    saved = dl.num_workers
    dl.num_workers = 2
    dl.num_workers = saved
    assert (dl.num_workers, dl.fake_l.num_workers) == (1, count) and list(dl.get_idxs()) == list(range(8))


def test_setting_it_on_all_loaders():
    dls = DataLoaders(TfmdDL(range(8), num_workers=2), torch.utils.data.DataLoader(range(8), num_workers=1))
    saved = dls.num_workers
    dls.num_workers = 0
    assert counts(dls) == [0, 0] and dls.num_workers == 0
    dls.num_workers = saved
    assert counts(dls) == [2, 1]
    with pytest.raises(ValueError, match="0 or more"):
        dls.num_workers = -1


@pytest.mark.parametrize(
    "membership, folder, names",
    [
        ("0::/", "", ("memory.max", "memory.current", "file")),
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7", ("memory.max", "memory.current", "file")),
        (
            "3:cpuset:/\n2:memory:/slurm/job_7/step_0",
            "memory/slurm/job_7",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
        ),
        ("2:memory:/docker/1f0c", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")),
    ],
    ids=["v2 container", "v2 nested", "v1 nested", "v1 container"],
)
def test_the_limit_of_a_control_group(tmp_path, membership, folder, names):
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "step_0").mkdir(parents=True)
    (group / "step_0/memory.max").write_text("max")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (group / names[0]).write_text("9000\n")
    (group / names[1]).write_text("5000\n")
    shared = names[2].replace("file", "shmem").replace("cache", "shmem")  # The cache includes it, and cannot drop it.
    (group / "memory.stat").write_text(f"other 1\n{names[2]} 500\n{shared} 200\n")
    assert free_memory(tmp_path) == 4300
