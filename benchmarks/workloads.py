"""The five workloads. Each function takes a folder for its files and a worker count, and gives `DataLoaders`."""

from collections.abc import Callable
from pathlib import Path

import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    DataLoaders,
    ImageDataLoaders,
    RandomSplitter,
    Resize,
    TensorImage,
    TfmdDL,
    TfmdLists,
    TransformBlock,
)


class Frames(TensorImage):
    pass


def speck(_: object) -> TensorImage:
    return TensorImage(torch.ones(1, 4, 4))


def frames(index: int) -> Frames:
    return Frames(torch.full((3, 224, 224), float(index)), fps=25)


def odd(index: int) -> int:
    return index % 2


def _generated(make: Callable[[int], TensorImage], count: int, batch_size: int, workers: int | None) -> DataLoaders:
    block = DataBlock((TransformBlock, CategoryBlock), get_x=make, get_y=odd, splitter=RandomSplitter(seed=0))
    return block.dataloaders(list(range(count)), bs=batch_size, num_workers=workers)


def tiny(_: Path, workers: int | None) -> DataLoaders:
    "80 items of 16 numbers: the fixed cost of an epoch."
    return _generated(speck, 80, 8, workers)


def digits(folder: Path, workers: int | None) -> DataLoaders:
    "1,797 PNG files of 8 by 8 pixels: the cost of an item."
    return ImageDataLoaders.from_folder(folder / "digits", valid_pct=0.2, seed=0, bs=64, num_workers=workers)


def photos(folder: Path, workers: int | None) -> DataLoaders:
    "640 JPEG files of 500 by 375 pixels, resized to 224: decoding."
    options = {"valid_pct": 0.2, "seed": 0, "bs": 32, "item_tfms": Resize(224)}
    return ImageDataLoaders.from_folder(folder / "photos", num_workers=workers, **options)


def arrays(_: Path, workers: int | None) -> DataLoaders:
    "1,280 float images in batches of 19 MB: the cost of moving a batch."
    return _generated(frames, 1280, 32, workers)


def manifest(_: Path, workers: int | None, count: int = 1_000_000) -> DataLoaders:
    "A million paths, of which each loader reads 64: the cost of handing a dataset over."
    paths = [Path(f"train/{index % 1000}/{index}.jpg") for index in range(count)]
    train, valid = (TfmdDL(TfmdLists(paths, speck), bs=16, n=64, num_workers=workers) for _ in range(2))
    return DataLoaders(train, valid)


def write_files(folder: Path) -> None:
    "Write the images, from those that come with scikit-learn."
    from PIL import Image
    from sklearn.datasets import load_sample_images

    from fastai_mpfix.demo import write_digits

    write_digits(folder / "digits")
    for label, pixels in enumerate(load_sample_images().images):
        (target := folder / "photos" / str(label)).mkdir(parents=True)
        for index in range(label, 640, 2):
            left, top = index % 140, index % 50
            Image.fromarray(pixels[top : top + 375, left : left + 500]).save(target / f"{index}.jpg")
