"""Training runs with workers. The same bodies run on the CPU, and on CUDA or MPS where there is one."""

import copy
import pickle

import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    Learner,
    Normalize,
    RandomSplitter,
    TensorImage,
    TransformBlock,
    aug_transforms,
    get_image_files,
    parent_label,
    set_seed,
)
from PIL import Image
from torch.utils.data import DataLoader

from fastai_mpfix import PickleCheckCallback, check_pickle
from fastai_mpfix.demo import small_cnn

from support import Items, assert_same, run_script, values

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*(pin_memory|CUDA is not available|GradScaler)")]


def mps_works():
    """Hosted macOS runners report a device on which nothing can be allocated."""
    try:
        return torch.backends.mps.is_available() and torch.ones(1, device="mps").item() == 1
    except RuntimeError:
        return False


AVAILABLE = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": mps_works()}


def need(kind, request):
    if not AVAILABLE[kind]:
        has_another = AVAILABLE["cuda"] or AVAILABLE["mps"]
        outcome = pytest.fail if request.config.getoption("--require-gpu") and not has_another else pytest.skip
        outcome(f"this machine has no {kind.upper()} device")


@pytest.fixture(params=AVAILABLE)
def device(request):
    need(request.param, request)
    return torch.device(request.param)


class Digit(TensorImage):
    pass


def loaders(digits, device, workers, **options):
    def read(path):
        assert not (torch.utils.data.get_worker_info() and torch.cuda.is_initialized())
        with Image.open(path) as image:
            return Digit(torch.tensor(list(image.tobytes())).reshape(1, 8, 8) / 240, source="digits")

    set_seed(0)
    on_device = [
        *aug_transforms(do_flip=False, max_warp=0, max_lighting=0),
        Normalize.from_stats([0.3], [0.4], cuda=False),
    ]
    block = DataBlock(
        (TransformBlock(read), CategoryBlock), get_y=parent_label, splitter=RandomSplitter(seed=0), batch_tfms=on_device
    )
    return block.dataloaders(
        get_image_files(digits).sorted()[::4], bs=32, num_workers=workers, device=device, **options
    )


@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "mixed"])
def test_the_loss_falls(device, method, mixed, digits, tmp_path):
    if mixed and device.type == "mps":
        pytest.skip("fastai's mixed precision is written for CUDA")
    dls = loaders(digits, device, 2, pin_memory=mixed)
    learn = Learner(dls, small_cnn(), path=tmp_path, cbs=PickleCheckCallback(strict=True))
    learn = learn.to_fp16() if mixed else learn
    learn.lr_find(num_it=11, suggest_funcs=None, show_plot=False)
    learn.fit_one_cycle(3, 1e-2)
    assert learn.recorder.losses[-1] < 0.7 * learn.recorder.losses[0]
    assert next(learn.model.parameters()).device.type == device.type


@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_equal_those_of_no_workers(device, method, pin_memory, digits):
    serial, parallel = (list(loaders(digits, device, n, pin_memory=pin_memory).train) for n in (0, 2))
    assert type(parallel[0][0]) is Digit and parallel[0][0].device.type == device.type
    assert_same(serial, parallel)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_reused_buffers_with_asynchronous_copies(device, method, pin_memory):
    loader = DataLoader(
        Items(lambda i: torch.full((500_000,), float(i // 2)), 80), 2, num_workers=2, pin_memory=pin_memory
    )
    sums = [batch.to(device, non_blocking=True).aminmax() for batch in loader]
    assert [(low.item(), high.item()) for low, high in sums] == [(i, i) for i in range(40)]


def test_no_worker_initialises_cuda(device, method):
    torch.ones(1, device=device)
    assert values(Items(lambda i: torch.cuda.is_initialized(), 2)) == [False, False]


def test_a_subclass_on_the_device_pickles(device):
    tensor = Digit(torch.arange(4.0), source="digits").to(device)
    for twin in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        assert_same(tensor, twin)
        assert twin.device == tensor.device


def test_a_plain_leaf_with_an_attribute_stays_a_leaf(device):
    tensor = torch.ones(2, device=device, requires_grad=True)
    tensor.label = "prompt"
    twin = pickle.loads(pickle.dumps(tensor))
    assert type(twin) is torch.Tensor and twin.is_leaf and twin.requires_grad and twin.label == "prompt"


def test_a_cuda_tensor_reaches_a_worker_by_copy_as_on_windows(request, spawn, monkeypatch):
    need("cuda", request)
    monkeypatch.setattr("fastai_mpfix.jobs.job_pickler.can_share_cuda", lambda: False)
    table = torch.arange(4.0, device="cuda")
    assert values(Items(lambda i: (table.add_(1).device.type, table.tolist()), 1)) == [("cuda", [1, 2, 3, 4])]
    assert table.tolist() == [0, 1, 2, 3]


def test_rows_of_a_cuda_table_come_back_without_the_table(request, spawn):
    need("cuda", request)
    table = torch.arange(4000.0, device="cuda").reshape(1000, 4)
    rows = values(Items(lambda i: table[i], 4))
    assert torch.equal(torch.stack(rows), table[:4]) and rows[0].untyped_storage().nbytes() == 16


def test_a_default_device(device, spawn):
    with torch.device(device):
        before = torch.get_device_module(device).get_rng_state() if device.type != "cpu" else torch.get_rng_state()
        assert check_pickle(DataLoader(["a", "b"], num_workers=1)).ok
        after = torch.get_device_module(device).get_rng_state() if device.type != "cpu" else torch.get_rng_state()
    assert torch.equal(before, after)


def test_distrib_ctx(request, tmp_path):
    need("cuda", request)
    code = """
        from fastai.vision.all import *
        from fastai.distributed import *
        from fastai_mpfix import *
        multiprocessing.set_start_method("spawn", force=True)
        sample = lambda i: tensor([i / 64])
        datasets = Datasets(range(64), [[sample], [sample]], splits=RandomSplitter(seed=0)(range(64)))
        dls = datasets.dataloaders(8, num_workers=2)
        learn = Learner(dls, nn.Linear(1, 1), MSELossFlat(), cbs=PickleCheckCallback())
        with learn.distrib_ctx(sync_bn=False):
            learn.fit_one_cycle(5, 0.1)
        assert learn.recorder.losses[-1] < learn.recorder.losses[0]
        print("trained")
    """
    ranks = min(torch.cuda.device_count(), 2)
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    assert run_script(tmp_path, code, launcher=launcher).count("trained") == ranks
