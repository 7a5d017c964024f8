"""One scan names every bad item, and changes nothing."""

import _thread
import itertools
import os
import random
import re
import shutil
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.distributed import DistributedDL
from fastai.tabular.all import TabularDataLoaders
from fastai.text.all import LMDataLoader, SortedDL, pad_input
from fastai.vision.all import (
    CategoryBlock,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    ImageBlock,
    ImageDataLoaders,
    L,
    Learner,
    MaskBlock,
    Path,
    Resize,
    SkipItemException,
    TfmdDL,
    get_image_files,
    parent_label,
)
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from fastai_mpfix import PickleCheckError, find_bad_items

from support import Items, eventually


def test_one_call_names_all_four_among_two_thousand_images(method, tmp_path):
    files = [tmp_path / ("cat", "dog")[i % 2] / f"{i}.jpg" for i in range(2000)]
    files[1900] = tmp_path / "ferret" / "1900.jpg"
    Image.fromarray(np.random.randint(0, 255, (32, 32, 3), "uint8")).save(tmp_path / "photo.jpg")
    for file in files:
        file.parent.mkdir(exist_ok=True)
        shutil.copy(tmp_path / "photo.jpg", file)
    block = DataBlock((ImageBlock, CategoryBlock(["cat", "dog"])), get_y=parent_label, item_tfms=Resize(8))
    block.splitter = lambda _: (range(1500), range(1500, 2000))
    dls = block.dataloaders(files, num_workers=2)
    files[7].write_bytes(files[7].read_bytes()[:-100])
    files[8].write_bytes(b"")
    files[1600].write_text("not a photo")
    found = Learner(dls, torch.nn.Identity()).find_bad_items() if method == "fork" else dls.find_bad_items()
    assert found.items == [files[i] for i in (7, 8, 1600, 1900)] and found.checked == 2000
    headline, truncated, unreadable, label, next_step = str(found).split("\n\n")
    assert next_step.endswith(": files = [each for each in files if each not in found.items]")
    assert "4 of 2,000" in headline and "truncated" in truncated and "7.jpg" in truncated
    assert "8.jpg" in unreadable and "dls.valid: item 100" in unreadable and "ferret" in label and "Categorize" in label


def mixed(i):
    if i == 3:
        raise ValueError("<b>no</b> audio")
    return {"wave": torch.full((2, 5 + (i in (9, 40))), {12: np.nan, 13: np.inf}.get(i, 1.0)), "rate": i}


@pytest.mark.parametrize("make", [DataLoader, TfmdDL])
@pytest.mark.parametrize("workers", [0, 2])
def test_errors_shapes_and_numbers(method, make, workers):
    found = find_bad_items(make(Items(mixed, 41), 8, True, num_workers=workers, drop_last=True))
    assert found.items == [3, 9, 12, 13, 40]
    assert "its shape is (2, 6), which cannot be collated with the usual (2, 5)" in found.causes[-1]
    assert found.causes[2] == "it holds NaN or infinity" and "&lt;b&gt;no" in found._repr_html_()


@pytest.mark.parametrize("make", [DataLoader, TfmdDL])
def test_an_item_that_kills_its_worker_is_named_and_the_scan_goes_on(spawn, make):
    items = Items(lambda i: os._exit(7) if i in (5, 6, 16) else 1 // (i != 11), 17)
    found = find_bad_items(make(items, 4, num_workers=2))
    assert found.items == [5, 6, 11, 16] and found.checked == 17
    assert found.causes[0].startswith("it kills its worker: it ended with exit code 7")


def test_shapes_that_the_collation_takes_are_not_bad(spawn):
    items = Items(lambda i: torch.ones(1 + i % 7 + (i == 20) * 30, 2 + (i == 5)), 21)
    assert find_bad_items(DataLoader(items, 4, num_workers=2, collate_fn=pad_sequence)).items == [5]
    assert find_bad_items(DataLoader(items, 1, num_workers=2)).items == []


def test_a_skipped_item_is_not_bad_and_a_worker_is_set_up(method):
    def item(i):
        if i == 2:
            raise SkipItemException
        return i

    assert find_bad_items(TfmdDL(Items(item), 4, num_workers=2)).items == []
    items = Items(lambda i: get_worker_info().dataset.scale)
    loader = DataLoader(
        items, 2, num_workers=2, worker_init_fn=lambda _: vars(get_worker_info().dataset).update(scale=2)
    )
    assert find_bad_items(loader).items == []


def test_a_table_s_rows(spawn):
    frame = pd.DataFrame({"age": [1.0, 2.0, np.nan, 4.0] * 2, "y": 1.0}, index=list("abcdefgh"))
    dls = TabularDataLoaders.from_df(frame, cont_names="age", y_names="y", valid_idx=[6, 7], bs=2, num_workers=1)
    found = dls.find_bad_items()
    assert [row.name for row in found.items] == ["c", "g"] and "the row with the index c" in str(found)


@pytest.mark.parametrize("workers", [0, 2])
def test_it_changes_nothing(method, workers):
    def run(scans):
        torch.manual_seed(0), random.seed(0)
        own, seen = random.Random(0), []
        items = Items(lambda i: seen.append(i) or i + own.random() + random.random() + torch.rand(()))
        loader = TfmdDL(items, 2, True, num_workers=workers)
        if scans:
            find_bad_items(loader)
        return list(seen), [batch.tolist() for batch in loader]

    assert run(True) == run(False)


@pytest.mark.timeout(120)
def test_ctrl_c_keeps_what_was_found(spawn, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A run in the background starts with it ignored.

    def item(i):
        if i == 20:
            (tmp_path / "reached").touch()
            threading.Event().wait(100)
        return 1 // i

    def interrupt():
        eventually((tmp_path / "reached").exists, 60)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    found = find_bad_items(DataLoader(Items(item, 40), 2, num_workers=1))
    assert found.items == [0] and not found.is_complete and "before Ctrl-C" in str(found)


def test_what_cannot_be_scanned_says_why(spawn):
    class Stream(IterableDataset):
        def __iter__(self):
            yield 1

    for wrong in ([1, 2], DataLoader(Stream())):
        with pytest.raises(TypeError, match="items have an index"):
            find_bad_items(wrong)
    stuck = DataLoader(Items(abs, rows=(i for i in "a")), num_workers=1)
    with pytest.raises(PickleCheckError, match="stuck.dataset.rows"):
        find_bad_items(stuck)


def paste(found, /, **variables):
    """Run the statement in the last line, with only these of the user's variables."""
    exec(str(found).splitlines()[-1].partition(": ")[2], variables)
    return variables


def photos(folder, sizes):
    files = [folder / ("cat", "dog")[i % 2] / f"{i}.png" for i in range(len(sizes))]
    for file, size in zip(files, sizes):
        file.parent.mkdir(exist_ok=True)
        Image.new("RGB", size).save(file)
    return files


@pytest.mark.parametrize(
    "sizes",
    [[(10 + i, 70 - i) for i in range(60)], [(12, 8), (8, 12)] * 5, [(12, 8), (12, 8), (8, 12)] * 20],
    ids=["all differ", "half and half", "a third"],
)
def test_a_missing_resize_is_not_blamed_on_the_photos(tmp_path, sizes):
    files = photos(tmp_path, [*sizes, (8, 8)])
    block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=lambda _: (range(len(files)), [0, 1]))
    dls = block.dataloaders(files, bs=4, num_workers=0)
    files[-1].write_text("not a photo")
    found = find_bad_items(dls)
    assert found.items == files[-1:] and not found.ok
    (fault,) = found.pipeline_faults
    assert re.search(r"its shape is \(3, \d+, \d+\)", fault) and fault in str(found)
    options = eval(f"dict({re.search(r'item_tfms=.*?[)]', fault)[0]})")
    resized = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, **options)
    assert find_bad_items(resized.dataloaders(files[:-1], bs=4, num_workers=0)).ok


def test_an_error_of_most_items_is_the_pipeline_s():
    found = find_bad_items(DataLoader(Items(lambda i: i.missing if i else i, 12), 4))
    assert not found.items and not found.ok and len(found) == 0
    assert "11 of the 12 items" in str(found) and "AttributeError" in found._repr_html_()
    found = find_bad_items(DataLoader(range(12), 4, collate_fn=lambda items: items.missing))
    assert not found.items and not found.ok and "AttributeError" in str(found)


def masks(void):
    def mask(i):
        return np.full((4, 4), 255 if i in void else i % 3, "uint8")

    blocks = ImageBlock, MaskBlock(["sky", "road", "car"])
    block = DataBlock(blocks, get_x=lambda _: np.zeros((4, 4, 3), "uint8"), get_y=mask)
    return block.dataloaders(range(16), bs=4, num_workers=0)


@pytest.mark.parametrize(
    "loss, bad",
    [
        (None, [5]),
        (CrossEntropyLossFlat(axis=1, ignore_index=255), []),
        (CrossEntropyLossFlat(axis=1, ignore_index=254), [5]),
        (lambda output, target: torch.nn.functional.cross_entropy(output, target, ignore_index=255), []),
        (CrossEntropyLossFlat(axis=1, ignore_index=255, weight=torch.ones(3, device="meta")), []),
    ],
)
def test_a_mask_value_with_no_code_is_bad_unless_the_loss_ignores_it(loss, bad):
    dls = masks({5})
    assert find_bad_items(dls).causes == ["its label holds 255, but the classes go from 0 to 2"]
    assert find_bad_items(Learner(dls, torch.nn.Conv2d(3, 3, 1), loss)).items == bad


def test_a_value_in_most_masks_asks_for_ignore_index():
    found = masks(range(1, 16)).find_bad_items()
    assert not found.items and "ignore_index=255" in str(found)


def test_with_no_codes_the_model_says_how_many_classes_there_are():
    loader = DataLoader([(torch.ones(2), {3: 4, 6: -1, 7: -100}.get(i, 3)) for i in range(12)], 4)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4))
    assert find_bad_items(Learner(DataLoaders(loader), model, torch.nn.CrossEntropyLoss())).items == [3, 6]
    assert model.training and model[1].num_batches_tracked == 0
    assert find_bad_items(Learner(DataLoaders(loader), model, torch.nn.MSELoss())).ok


def test_batch_transforms_count():
    items = Items(lambda i: torch.tensor([np.nan if i == 2 else i - 5.0]), 12)
    assert find_bad_items(TfmdDL(items, 4, num_workers=0, after_batch=lambda batch: batch.nan_to_num())).ok
    assert find_bad_items(TfmdDL(items, 4, num_workers=0, after_batch=lambda batch: 1 / batch)).items == [2, 5]


def test_text_loaders_name_texts(method):
    lengths = [3 + i % 7 for i in range(20)]
    texts = Items(lambda i: (torch.ones(lengths[i], dtype=torch.long) * (1 // int(i != 7)),), 20)
    windows = LMDataLoader(texts, lengths, bs=2, seq_len=5, shuffle=True, num_workers=1)
    found = find_bad_items(windows)
    assert found.items == [7] and "lengths" not in str(found)
    padded = SortedDL(texts, res=lengths, bs=4, shuffle=True, before_batch=pad_input, num_workers=1)
    assert find_bad_items(padded).items == [7]


def test_a_collation_that_kills_its_worker(spawn):
    loader = DataLoader(range(8), 4, num_workers=1, collate_fn=lambda items: os._exit(3) if 5 in items else items)
    assert find_bad_items(loader).items == [5]


def test_samplers_without_an_end_or_a_second_reading():
    class Endless:
        def __iter__(self):
            return itertools.cycle([0, 1, 2])

    assert find_bad_items(DataLoader([1.0, np.nan, 1.0, np.nan], 2, sampler=Endless())).items == [1]
    once = DataLoader(range(4), 2, sampler=iter([0, 1]))
    with pytest.raises(TypeError, match="use up"):
        find_bad_items(once)
    assert len(next(iter(once))) == 2


def test_the_last_line_leaves_out_rows_and_indices():
    frame = pd.DataFrame({"age": [1.0, 2.0, np.nan, 4.0, 5.0, 6.0], "y": 1.0}, index=list("abcdef"))
    dls = TabularDataLoaders.from_df(frame, cont_names="age", y_names="y", valid_idx=[4, 5], bs=2)
    found = dls.find_bad_items()
    assert list(paste(found, found=found, frame=frame)["frame"].index) == list("abdef")
    numbers = [1.0, np.nan, 3.0, 4.0]
    loader = DataLoader(numbers, 2)
    # The result has no variable here, so the line makes one.
    line = str(find_bad_items(loader)).splitlines()[-1].partition(": ")[2]
    scope = {"numbers": numbers, "loader": loader, "find_bad_items": find_bad_items, "torch": torch}
    exec(line, scope)
    assert list(scope["numbers"]) == [1.0, 3.0, 4.0]


@pytest.mark.parametrize("make", [ImageDataLoaders, ImageFolder])
def test_the_result_is_used_as_that_of_verify_images(tmp_path, make):
    broken = photos(tmp_path, [(4, 4)] * 10)[7]
    if make is ImageFolder:
        loaders = DataLoader(ImageFolder(tmp_path, to_tensor), 2)
    else:
        loaders = ImageDataLoaders.from_folder(tmp_path, valid_pct=0.2, seed=0, bs=2, num_workers=0)
    broken.write_text("not a photo")
    found = find_bad_items(loaders)
    assert isinstance(found.items, L) and len(found) == 1 and list(found) == [broken] and not found.ok
    assert str(found).endswith(": found.items.map(Path.unlink)")
    paste(found, found=found, Path=Path)
    assert len(get_image_files(tmp_path)) == 9 and not broken.exists()


@pytest.mark.parametrize("mishap", [lambda: 1 // 0, lambda: np.nan])
def test_a_fault_that_strikes_at_random_is_not_blamed_on_items(mishap):
    random.seed(0)
    items = Items(lambda i: mishap() if i == 77 or random.random() < 0.02 else 1.0, 300)
    found = find_bad_items(DataLoader(items, 4))
    assert found.items == [77] and "does not fail every time" in str(found)


def test_a_label_that_the_fit_may_take_is_not_listed():
    class Clamp(Callback):
        def before_batch(self):
            self.learn.yb = (self.y.clamp(max=2),)

    dls, model = masks({5}), torch.nn.Conv2d(3, 3, 1)
    assert "ignore_index=255" in str(find_bad_items(dls))
    assert find_bad_items(Learner(dls, torch.nn.Conv2d(3, 256, 1))).ok
    for options in ({"cbs": Clamp()}, {"loss_func": lambda output, target: output["out"].sum()}):
        found = find_bad_items(Learner(dls, model, **options))
        assert not found.items and "may be bad, such as item" in str(found)


def test_a_table_s_unseen_category():
    frame = pd.DataFrame({"age": [1.0] * 10, "y": list("ababababac")})
    dls = TabularDataLoaders.from_df(frame, cont_names="age", y_names="y", valid_idx=[6, 7, 8, 9], bs=2)
    assert [row.name for row in dls.find_bad_items()] == [9]


def test_a_model_that_holds_an_activation_is_still_asked():
    loader = DataLoader([(torch.ones(2), 4 if i == 3 else 0) for i in range(8)], 4)
    model = torch.nn.Linear(2, 4)
    model.stored = [model(torch.ones(2))]
    assert find_bad_items(Learner(DataLoaders(loader), model, torch.nn.CrossEntropyLoss())).items == [3]


def test_a_sound_file_with_a_wrong_label_is_not_offered_for_deletion(tmp_path):
    photos(tmp_path, [(4, 4)] * 10)
    block = DataBlock((ImageBlock, CategoryBlock(["cat"])), get_y=lambda file: "dog" if file.stem == "7" else "cat")
    block.splitter = lambda files: ([i for i, file in enumerate(files) if file.stem != "7"], range(len(files)))
    found = block.dataloaders(get_image_files(tmp_path), bs=2, num_workers=0).find_bad_items()
    assert len(found) == 1 and "unlink" not in str(found)


def test_a_loader_s_own_methods_may_make_an_item_sound():
    class Filling(DataLoader):
        def __iter__(self):
            return (batch.nan_to_num() for batch in super().__iter__())

    class Grouping(TfmdDL):
        def chunkify(self, items):
            return (list(group) for _, group in itertools.groupby(items, len))

    filling = Filling([np.nan, *[1.0] * 7], 4)
    grouping = Grouping([torch.ones(1 + (i == 3)) for i in range(8)], 4, num_workers=0)
    for loader in (filling, grouping):
        assert list(loader) and not find_bad_items(loader).items


def test_sizes_inside_other_kinds_of_item():
    def as_tensors(images):
        return torch.stack([to_tensor(image) for image in images])

    images = [Image.new("RGB", (8, 12) if i % 3 else (12, 8)) for i in range(60)]
    found = find_bad_items(DataLoader(images, 4, collate_fn=as_tensors))
    assert not found.items and "Resize((12, 8))" in str(found)


def test_other_samplers_and_wrappers():
    table = torch.ones(10).index_fill(0, torch.tensor([1, 8]), np.nan)
    assert find_bad_items(DataLoader(table, None, sampler=torch.arange(10).split(4))).items == [1, 8]

    class InOrder:
        def __iter__(self):
            return iter(range(10))

    assert find_bad_items(DataLoader(table, 4, sampler=InOrder(), drop_last=True)).items == [1, 8]
    assert find_bad_items(DistributedDL(TfmdDL(Items(table.__getitem__, 10), 2, num_workers=0), 0, 1)).items == [1, 8]

    class Endless:
        def __getitem__(self, i):
            return i

    with pytest.raises(TypeError, match="items have an index"):
        find_bad_items(TfmdDL(Endless(), 2, num_workers=0))
