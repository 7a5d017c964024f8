"""Writes one file of each format into the working folder. Each `v*` folder here was written by a released version."""

import json
import os
import pickle
import tempfile
from collections import namedtuple
from dataclasses import dataclass, field
from pathlib import Path

import torch
from fastai.vision import all as fastai
from PIL import Image
from torchvision import tv_tensors

from fastai_mpfix import PickleCheckCallback, find_bad_items, per_worker, picklable, profile_loader, shared_list

Shift = namedtuple("Shift", "amount", defaults=[1])


@dataclass
class Gain:
    factor: float
    shifts: list = field(default_factory=lambda: [Shift()])


class Brighten(fastai.Transform):
    order = 20

    def __init__(self, gain):
        super().__init__()
        self.__gain = gain

    def encodes(self, x: fastai.TensorImage):
        return x * self.__gain.factor + sum(each.amount for each in Gain(0).shifts)


@fastai.ToTensor
def encodes(self, image: fastai.PILImageBW):
    return fastai.TensorImageBW(255 - fastai.image2tensor(image))


def scaler(factor):
    def scale(x: int):
        return x * factor

    return scale


target = Path.cwd()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    files = [Path(f"{i}.png") for i in range(8)]
    for i, file in enumerate(files):
        Image.new("L", (8, 8), 10 * i).save(file)
    fastai.set_seed(0)
    block = fastai.DataBlock(
        (fastai.ImageBlock(fastai.PILImageBW), fastai.CategoryBlock),
        get_x=picklable(lambda path: path.with_suffix(".png")),
        get_y=lambda path: "ab"[int(path.stem) % 2],
        item_tfms=fastai.Resize(4),
        batch_tfms=[Brighten(Gain(2.0)), *fastai.aug_transforms(max_warp=0)],
    )
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    learn = fastai.Learner(
        block.dataloaders(files, bs=2, num_workers=0), model, metrics=fastai.accuracy, cbs=PickleCheckCallback()
    )
    learn.fit_one_cycle(1)
    learn.export(target / "export.pkl")
    label, _, chances = learn.predict(files[3])
    os.chdir(target)

Path("expected.json").write_text(json.dumps({"label": label, "chances": chances.tolist()}) + "\n")
looped = fastai.TensorImage([1, 2])
looped.me = looped
leaf = torch.Tensor._make_subclass(tv_tensors.Image, torch.ones(1), True)
Path("objects.pkl").write_bytes(pickle.dumps((picklable(scaler(3)), looped, leaf, per_worker(range, 5))))

loader = fastai.TfmdDL(range(4), bs=2, num_workers=0, after_item=lambda i: 1 / i)
results = {
    "shared_list": shared_list({"id": i} for i in range(3)),
    "bad_items": find_bad_items(loader),
    "profile": profile_loader(fastai.TfmdDL(range(64), bs=2, num_workers=0)),
}
Path("results.pkl").write_bytes(pickle.dumps(results))
