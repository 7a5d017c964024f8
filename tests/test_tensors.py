import copy
import io
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import pytest
import torch
from fastai.torch_core import TensorImage
from fastcore.foundation import L
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import models, tv_tensors

from support import Items, assert_as_serial, assert_same, plain, values


class Clip(TensorImage):
    pass


class Bare(torch.Tensor):
    pass


class Unwrapping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            bare = [each.as_subclass(torch.Tensor) if isinstance(each, cls) else each for each in args]
            return func(*bare, **(kwargs or {}))


def saved(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), **{"weights_only": False, **options})


ROUTES = {
    **{f"pickle{n}": lambda t, n=n: pickle.loads(pickle.dumps(t, n)) for n in (2, 3, 4, 5)},
    "cloudpickle": lambda t: pickle.loads(cloudpickle.dumps(t)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": saved,
    "multiprocessing": lambda t: pickle.loads(ForkingPickler.dumps(t)),
}
CLASSES = [Clip, Bare, Unwrapping, tv_tensors.Image]
DATA = {
    "ordinary": lambda: torch.arange(6.0).reshape(2, 3),
    "view": lambda: torch.arange(24.0).reshape(4, 6)[1:, ::2].T,
    "empty": lambda: torch.empty(0, 3),
    "conjugate": lambda: torch.tensor([1 + 2j, 3 - 1j]).conj(),
    "uint16": lambda: torch.tensor([1, 60000]).to(torch.uint16),
    "bfloat16": lambda: torch.tensor([1.5, -2.0]).bfloat16(),
}


def make(cls, data, requires_grad=False, **attributes):
    tensor = torch.Tensor._make_subclass(cls, data, requires_grad)
    vars(tensor).update(attributes)
    return tensor


def status(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.requires_grad, tensor.is_leaf


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("cls", CLASSES)
def test_a_subclass_survives(cls, route):
    for data in DATA.values():
        tensor = make(cls, data(), fps=25, tags=["a"])
        assert_same(tensor, ROUTES[route](tensor))
    assert status(ROUTES[route](make(cls, torch.ones(2), True))) == (True, True)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("data", ["ordinary", "uint16"])
def test_an_attribute_may_refer_to_its_tensor(cls, route, data):
    tensor = make(cls, DATA[data]())
    tensor.family = {"me": [tensor]}
    twin = ROUTES[route](tensor)
    assert type(twin) is cls and twin.family["me"][0] is (tensor if route == "copy" else twin)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    cls=st.sampled_from(CLASSES),
    route=st.sampled_from(sorted(ROUTES)),
    shape=st.lists(st.integers(0, 3), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.uint16, torch.int64, torch.bool, torch.complex64]),
    step=st.integers(1, 2),
    wants_grad=st.booleans(),
    attributes=st.dictionaries(st.sampled_from(["fps", "size", "stride"]), st.integers() | st.tuples(st.text())),
)
@pytest.mark.filterwarnings("ignore:The attribute")
def test_any_tensor_survives(cls, route, shape, dtype, step, wants_grad, attributes):
    data = torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
    data = data[..., ::step] if shape else data
    tensor = make(cls, data, wants_grad and dtype.is_floating_point, **attributes)
    twin = ROUTES[route](tensor)
    assert_same(tensor, twin)
    assert status(twin) == status(tensor)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_subclass_goes_to_a_worker_and_back(cls, method):
    tensors = [make(cls, data(), fps=25) for data in DATA.values()] + [make(cls, torch.rand(200, 200).T, True)]
    got = values(tensors)
    assert_same(tensors, got)
    assert status(got[-1]) == (True, True)


def test_ordinary_files_do_not_name_the_package():
    for tensor in (torch.ones(2), make(Clip, torch.ones(2), True, fps=[25]), make(Bare, DATA["uint16"]())):
        assert b"mpfix" not in pickle.dumps(tensor)


@pytest.mark.parametrize("cls", CLASSES)
def test_weights_only_loads_what_is_allowed(cls):
    tensor = make(cls, torch.ones(2), True, fps=25)
    with pytest.raises(pickle.UnpicklingError):
        saved(make(Bare, torch.ones(2)), weights_only=True)
    with torch.serialization.safe_globals([cls]):
        assert_same(tensor, saved(tensor, weights_only=True))


def test_multiprocessing_still_shares_memory():
    tensor = make(Clip, torch.zeros(2))
    ROUTES["multiprocessing"](tensor).add_(1)
    assert tensor.tolist() == [1, 1]


def test_an_author_s_own_reduce_is_kept():
    class Own(torch.Tensor):
        def __reduce_ex__(self, protocol):
            return str, ("mine",)

    assert ROUTES["pickle4"](make(Own, torch.ones(1))) == copy.copy(make(Own, torch.ones(1))) == "mine"


@pytest.mark.filterwarnings("ignore:The attribute")
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    "name, value",
    [("size", 8), ("size", (3, 4)), ("size", [3, 4]), ("size", None), ("stride", 2), ("numel", 5), ("dim", "x")],
)
def test_a_hidden_method_does_not_stop_training(name, value, on_class, spawn):
    cls = type("Frames", (TensorImage,), {name: value} if on_class else {})

    def frames(i):
        tensor = cls(torch.full((3, 32, 32), i / 8))
        if not on_class:
            setattr(tensor, name, value)
        return tensor

    assert_as_serial(Items(frames))
    batch = next(iter(torch.utils.data.DataLoader(Items(frames), 4, num_workers=2)))
    assert getattr(batch, name) == value and "Frames" in repr(batch)
    size = batch.size()
    assert size == plain(batch).size() == batch.as_subclass(torch.Tensor).shape
    torch.nn.functional.cross_entropy(models.resnet18()(batch), torch.arange(4)).backward()


def test_hiding_a_method_warns_once_and_keeps_a_list_editable():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            tensor = make(Bare, torch.ones(2))
            tensor.tile = [1]
    assert len(caught) == 1 and "`tile`" in str(caught[0].message)
    tensor.tile.append(2)
    tiled = tensor.tile(2)  # pytest would split this into a read and a call, if it stood in the assertion.
    assert vars(tensor) == {"tile": [1, 2]} and tiled.tolist() == [1] * 4


@pytest.mark.filterwarnings("ignore:The attribute")
def test_an_attribute_reads_as_its_value_inside_a_library_too():
    mean = [0.4, 0.5]
    assert L([TensorImage(torch.zeros(1), mean=mean)]).attrgot("mean")[0] is mean


def test_a_hidden_property_is_named():
    class Boxed(torch.Tensor):
        shape = (3, 4)

    with pytest.raises(TypeError, match="`shape` of Boxed"):
        torch.utils.data.default_collate([make(Boxed, torch.ones(2))])


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_plain_leaf_that_says_it_is_on_cuda_stays_a_leaf(monkeypatch, platform):
    """Only the choice of a route is faked. `test_gpu.py` has the same on a device."""
    tensor = torch.ones(2, requires_grad=True)
    tensor.label = "prompt"
    with monkeypatch.context() as change:
        change.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
        change.setattr("sys.platform", platform)
        data = pickle.dumps(tensor)
    twin = pickle.loads(data)
    assert type(twin) is torch.Tensor and twin.is_leaf and twin.requires_grad and twin.label == "prompt"
    assert (b"_rebuild_parameter" in data) == (platform == "linux"), "this is the route that shares CUDA memory"
