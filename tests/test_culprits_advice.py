"""Every failure ends with what the user owns, and a fix that works when it is followed to the letter."""

import asyncio
import os
import re
import threading
import traceback
import warnings

import pandas as pd
import pytest
import torch
from fastai.data.all import CategoryBlock, DataBlock, IndexSplitter, SkipItemException, TfmdDL, TransformBlock
from fastai.learner import Learner
from PIL import Image
from torch.utils.data import DataLoader, Subset, get_worker_info
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from fastai_mpfix import PickleCheckError, check_pickle, find_bad_items, no_workers, replay_failure

from support import Items, values


def failure(loader):
    with pytest.raises(Exception) as caught:
        list(loader)
    return caught.value


def last_lines(loader):
    (note,) = failure(loader).__notes__
    assert len(note) < 500
    return note


def test_only_an_attribute_of_the_user_s_is_to_be_assigned():
    class Reader:
        def __init__(self):
            self.guard = threading.Lock()

    layer = torch.nn.Linear(1, 1)
    layer.guard, self = threading.Lock(), Reader()
    own, torch_s = check_pickle([self, layer], "export").problems
    assert "import per_worker; self.guard = per_worker(threading.Lock)" in own.fix and "self." not in torch_s.fix
    exec(own.fix.partition("process: ")[2])
    assert check_pickle(self, "export").ok


def test_a_sample_whose_getattr_recurses(method):
    class Signal:
        def __init__(self):
            self.metadata = {"rate": 8}

        def __getattr__(self, name):
            return self.metadata[name]

    def guarded(self, name, original=Signal.__getattr__):
        if name.startswith("__"):
            raise AttributeError(name)
        return original(self, name)

    Signal.__getstate__ = lambda self: vars(self)
    with pytest.raises(PickleCheckError, match="(?s)a Signal pickles.*AttributeError for names that start with '__'"):
        values(Items(lambda i: Signal(), 1))
    Signal.__getattr__ = guarded
    assert values(Items(lambda i: Signal(), 1))[0].rate == 8


def test_an_error_after_a_fork_names_the_inherited_object_that_was_in_use(fork, capsys):
    used, unused, parent = asyncio.new_event_loop(), asyncio.new_event_loop(), os.getpid()

    class Remote(Items):
        def __getitem__(self, i):
            return self.clients["a"].is_closed() + 1 // (os.getpid() == parent)

    frames = DataLoader(Remote(None, clients={"a": used}, spare=unused), 2, num_workers=1)
    text = last_lines(frames)
    assert "`loader.dataset.clients['a']` (an asyncio" in text and "spare" not in text
    assert "per_worker" in text and 'multiprocessing_context="forkserver"' in text
    assert replay_failure().tolist() == [1, 1]
    printed = capsys.readouterr().out
    assert "Replaying frames, batch 0: item 0, item 1" in printed and "clients['a']" in printed
    used.close(), unused.close()


@pytest.mark.parametrize(
    "newer",
    [
        lambda: DataLoader(Items(lambda i: {}[i])),
        lambda: TfmdDL(Items(lambda i: {}[i]), num_workers=0),
        lambda: DataLoader(Items(abs), num_workers=1, worker_init_fn=lambda _: {}[0]),
        lambda: DataLoader(Items(abs, rows=(i for i in "a")), num_workers=1),
    ],
)
def test_an_older_error_is_not_replayed_after_a_newer_one(spawn, newer, capsys):
    older = DataLoader(Items(lambda i: 1 / 0), num_workers=1)
    failure(older), failure(newer())
    assert replay_failure() is None and "nothing to replay" in capsys.readouterr().out


def labelled(workers):
    names = [f"breed_{i}" for i in range(1000)]
    frame = pd.DataFrame({"label": [*names[:9], "typo"]}, index=[f"dog{i}" for i in range(10)])
    blocks = TransformBlock, CategoryBlock(names)
    block = DataBlock(blocks, get_x=lambda row: 1.0, get_y=lambda row: row["label"], splitter=IndexSplitter([0]))
    return block.dataloaders(frame, bs=3, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_last_lines_name_the_row_and_the_transform(method, workers):
    dogs = labelled(workers)
    error = failure(dogs.train)
    assert type(error) is KeyError and error.args == ("Label 'typo' was not included in the training dataset",)
    ending = "".join(traceback.format_exception(error))[-500:]
    assert "the row with the index dog9 (label=typo), in the transform Categorize." in ending
    assert "find_bad_items(loader)" in ending
    with no_workers():
        assert "dog9" in last_lines(dogs.train)


@pytest.mark.parametrize("make, workers", [(DataLoader, 1), (TfmdDL, 1), (TfmdDL, 0)])
def test_the_odd_item_is_named_with_both_shapes(spawn, make, workers):
    items = Items(lambda i: (i, torch.ones(3, 4 + (i == 64))), 200)
    text = last_lines(make(items, 64, num_workers=workers))
    assert "collating item 64, whose shape is (3, 5) where others have (3, 4)." in text


@pytest.mark.parametrize("workers", [0, 1])
def test_a_skipped_item_does_not_shift_the_blame(spawn, workers):
    def item(i):
        if i == 0:
            raise SkipItemException
        return torch.ones(1 + (i == 6))

    assert re.findall(r"item (\d+), whose", last_lines(TfmdDL(Items(item, 20), 4, num_workers=workers))) in ([], ["6"])


def test_a_file_of_an_image_folder_is_named(spawn, tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (2, 2)).save(tmp_path / "cats" / "a.png")
    (tmp_path / "cats" / f"{'b' * 200}_empty.png").touch()
    assert "_empty.png)." in last_lines(DataLoader(Subset(ImageFolder(tmp_path, to_tensor), [1]), num_workers=1))


def test_a_warning_points_at_the_user_s_line(method):
    items = Items(lambda i: next(iter(())) if get_worker_info() else i)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(DataLoader(items, num_workers=1))
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]


def advised_call(error):
    return re.search(r"To list every bad item, call (.*)", error.__notes__[0])[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_advised_scan_uses_the_user_s_name_for_the_loader_or_none(method, workers):
    dls = DataBlock(get_x=lambda i: torch.ones(1) * (1 // i), get_y=lambda i: 1.0).dataloaders(
        range(1, 9), num_workers=workers
    )
    learn = Learner(dls, torch.nn.Identity(), loss_func=lambda *_: torch.zeros(()))
    with pytest.raises(ZeroDivisionError) as nameless:
        learn.get_preds(dl=dls.test_dl([1, 2, 0, 3]))
    assert advised_call(nameless.value) == "find_bad_items()" and find_bad_items().items == [0]
    unseen = dls.test_dl([1, 2, 0, 3])
    with pytest.raises(ZeroDivisionError) as named:
        learn.get_preds(dl=unseen)
    assert advised_call(named.value) == "find_bad_items(unseen)"


@pytest.mark.parametrize("content", [None, b"not a photo"])
def test_a_missing_or_corrupt_file_gets_no_talk_of_forks(fork, tmp_path, content):
    file, handle = tmp_path / "a.png", asyncio.new_event_loop()
    if content:
        file.write_bytes(content)
    text = last_lines(DataLoader(Items(lambda i: handle.is_closed() or Image.open(file)), num_workers=1))
    assert "find_bad_items(" in text and "replay_failure()" in text
    assert "fork" not in text and "per_worker" not in text
    handle.close()


def test_an_earlier_batch_is_not_taken_for_the_items_of_a_failing_one():
    def before_batch(items):
        if items[0][1] == 2:
            raise ValueError("bad shape")
        return items

    loader = TfmdDL([(torch.ones(3), i) for i in range(4)], 2, num_workers=1)
    loader.before_batch = before_batch
    with no_workers():
        assert "whose shape" not in last_lines(loader)


def test_an_error_whose_message_raises_keeps_its_class(method):
    class Wordless(Exception):
        def __str__(self):
            return self.missing

    def item(i):
        raise Wordless

    assert type(failure(DataLoader(Items(item), num_workers=1))) is Wordless
