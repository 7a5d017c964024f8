"""The five reports that the project began from."""

import ctypes
from collections import OrderedDict

import pytest
import torch
from fastai.vision.all import CategoryBlock, DataBlock, IndexSplitter, Learner, TensorImage, TransformBlock
from torch import nn
from torch.utils.data import DataLoader, default_collate

from fastai_mpfix import PickleCheckCallback

from support import Items, assert_as_serial, assert_same


def test_a_loader_subclass_with_a_closure_for_collate(method):
    def by_split(collate):
        return lambda tasks: collate([OrderedDict((key, collate(task[key])) for key in task) for task in tasks])

    class Tasks(DataLoader):
        def __init__(self, tasks, **options):
            super().__init__(tasks, 2, collate_fn=by_split(default_collate), **options)

    tasks = [{"support": [torch.ones(2) * i] * 3, "query": [torch.ones(2) * -i]} for i in range(6)]
    assert_same(list(Tasks(tasks)), list(Tasks(tasks, num_workers=2)))


def test_a_transform_made_inside_a_function(method):
    def padder(width):
        return lambda i: {"image": nn.functional.pad(torch.ones(2, 2) * i, (width,) * 4), "index": i}

    assert_as_serial(Items(padder(1)))


def test_a_ctypes_structure_whose_new_needs_arguments(method):
    class Context(ctypes.Structure):
        _fields_ = [("kind", ctypes.c_int), ("numbers", ctypes.c_int * 2)]

        def __new__(cls, kind, number):
            return super().__new__(cls)

        def __init__(self, kind, number):
            self.kind, self.numbers[1], self.label = kind, number, "cpu"

    context = Context(1, 3)
    for _ in range(2):
        assert_as_serial(Items(lambda i: (i, context.kind, context.numbers[1], context.label)))


def test_decord_s_own_context(method):
    context = pytest.importorskip("decord").cpu(3)
    assert_as_serial(Items(lambda i: (i, context.device_id)))


@pytest.mark.filterwarnings("ignore:The attribute")
def test_a_size_attribute_trains(method, tmp_path):
    class Stack(TensorImage):
        @classmethod
        def create(cls, i):
            return cls(torch.full((3, 8, 8), i / 32), size=8)

    blocks = TransformBlock(type_tfms=Stack.create), CategoryBlock
    block = DataBlock(blocks, get_y=lambda i: i % 2, splitter=IndexSplitter(range(24, 32)))
    dls, serial = (block.dataloaders(range(32), tmp_path, bs=4, shuffle=False, num_workers=n) for n in (2, 0))
    assert_same(list(serial.train), list(dls.train))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    learn = Learner(dls, model, cbs=PickleCheckCallback())
    learn.lr_find(num_it=8, suggest_funcs=None, show_plot=False)
    learn.fit_one_cycle(1)
    assert learn.recorder.losses[-1].isfinite()


def test_a_subclass_that_unwraps_its_arguments(method):
    class Volume(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*[a.as_subclass(torch.Tensor) if isinstance(a, cls) else a for a in args], **kwargs or {})

    def scan(i):
        volume = torch.full((2, 2), i).as_subclass(Volume)
        volume.spacing = (1, i)
        return volume

    assert_as_serial(Items(scan), batch_size=None)
    assert_as_serial(Items(scan))
