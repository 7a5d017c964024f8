"""Where stock's workers are right, ours do the same: with tensors, maps, files, generators and patched libraries."""

import colorsys
import copy
import functools
import importlib
import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fastai_mpfix import check_pickle, enable_mpfix

from support import Items, values

pytestmark = pytest.mark.timeout(120)


class Table(Items):
    """Each item is `make(self.table, index)`, so that the dataset itself holds the table."""

    def __getitem__(self, i):
        return self.make(self.table, i)


def add_one(table, i):
    table[i] += 1
    return float(table[i])


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_what_a_spawned_item_writes_to_a_tensor_is_kept(spawn, size):
    dataset = Table(add_one, 4, table=torch.zeros(size))
    assert [values(dataset), values(dataset)] == [[1] * 4, [2] * 4] and dataset.table[:4].tolist() == [2] * 4


def test_a_spawned_item_does_not_write_to_a_dataset_s_map(spawn, tmp_path):
    dataset = Table(add_one, 4, table=np.memmap(tmp_path / "map", np.float32, "w+", shape=4))
    assert values(dataset) == [1] * 4 and not np.fromfile(tmp_path / "map", np.float32).any()


def test_an_item_in_shared_memory_arrives_as_that_memory(method):
    dataset = Table(lambda table, i: (table[i], table[i, 1:]), 2, table=torch.zeros(2, 3).share_memory_())
    for row, tail in values(dataset):
        row += 1
        tail *= 5
    assert dataset.table.tolist() == [[1, 5, 5]] * 2


def test_a_tensor_that_torch_has_mapped_from_a_file_is_loaded(method, tmp_path):
    torch.save(torch.arange(6).view(2, 3), tmp_path / "table.pt")
    dataset = Table(lambda table, i: table[i], 2, table=torch.load(tmp_path / "table.pt", mmap=True))
    assert [row.tolist() for row in values(dataset)] == [[0, 1, 2], [3, 4, 5]]


def test_overlapping_columns_of_a_large_table_stay_one_memory(method):
    def columns(i):
        table = torch.zeros(1000, 1000)
        return table[:, :2], table[:, 1 + i]

    (pair, inside), (other_pair, beside) = values(Items(columns, 2))
    pair += 1
    other_pair += 1
    assert inside.sum() == 1000 and beside.sum() == 0 and beside.untyped_storage().nbytes() == beside.nbytes


@pytest.fixture
def records(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(b"%03d\n" % i for i in range(1000)))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        yield file


class Stream(IterableDataset):
    def __init__(self, file, seeks):
        self.file, self.seeks = file, seeks

    def __iter__(self):
        if self.seeks:
            self.file.seek(400 * get_worker_info().id)
        for _ in range(3):
            time.sleep(0.01)
            yield int(self.file.read(4))


def test_a_forked_stream_reads_on_in_each_epoch(fork, records):
    stream = Stream(records, seeks=False)
    assert sorted(values(stream) + values(stream)) == list(range(12))


def test_a_spawned_stream_that_would_repeat_itself_raises(spawn, records):
    with pytest.raises(RuntimeError, match=r"reads on in `.*dataset\.file` with no seek"):
        values(Stream(records, seeks=False))


def test_a_check_of_items_that_read_on_says_to_seek(spawn, records):
    loader = DataLoader(Table(lambda file, i: int(file.read(4)), table=records), 4, num_workers=1)
    (problem,) = check_pickle(loader).problems
    assert problem.fix.startswith("seek to") and records.tell() == 0


def test_items_that_read_on_through_numpy_do_not_repeat(method, records):
    loader = DataLoader(Table(lambda file, i: int(np.fromfile(file, "S4", 1)[0]), 3, table=records), 3, num_workers=1)
    if method == "fork":
        assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1, 2], [3, 4, 5]]
    else:
        with pytest.raises(RuntimeError, match="with no seek"):
            list(loader)


def test_a_stream_that_seeks_has_a_position_of_its_own(method, records):
    assert values(Stream(records, seeks=True)) == [0, 100, 1, 101, 2, 102]


def test_forked_workers_do_not_overwrite_each_other(fork, tmp_path):
    with open(tmp_path / "log", "w+b", buffering=0) as file:
        values(Items(lambda i: file.write(b"%d\n" % i)))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(8))


class Jumping(Items):
    def __init__(self):
        super().__init__(None, base=np.random.PCG64(0), seeded=torch.Generator().manual_seed(5), start=random.Random(1))

    def __getitem__(self, i):
        return int(self.base.jumped(i).random_raw()), self.seeded.initial_seed(), copy.deepcopy(self.start).random()


@pytest.mark.parametrize("same_batches", [False, True])
def test_a_generator_that_items_only_read_is_left_alone(method, same_batches):
    dataset = Jumping()
    expected = [dataset[i] for i in range(8)]
    loader = DataLoader(dataset, None, num_workers=2, collate_fn=tuple)
    enable_mpfix(same_batches=same_batches)
    try:
        assert list(loader) == list(loader) == list(DataLoader(dataset, None, collate_fn=tuple)) == expected
    finally:
        enable_mpfix()


def test_same_batches_seeds_a_generator_that_is_read_and_drawn_from(method):
    class Paired(Items):
        def __getitem__(self, i):
            state = self.rng.getstate()
            image = self.rng.random()
            self.rng.setstate(state)
            return image, self.rng.random()

    def epoch(workers):
        torch.manual_seed(0)
        return list(DataLoader(Paired(None, rng=random.Random(0)), None, num_workers=workers))

    enable_mpfix(same_batches=True)
    try:
        pairs = epoch(2)
        assert pairs == epoch(0) and len({image for image, mask in pairs if image == mask}) == 8
    finally:
        enable_mpfix()


class Doubled:
    def __call__(self, *rgb):
        return [2 * rgb[0]]


@pytest.mark.parametrize("replacement", [Doubled(), functools.partial(np.multiply, [2], dtype=int), lambda r: [2 * r]])
def test_a_replaced_attribute_arrives_however_the_item_reaches_it(spawn, monkeypatch, replacement):
    monkeypatch.setattr(colorsys, "rgb_to_yiq", replacement)
    dataset = Items(lambda i: vars(importlib.import_module("color" + "sys"))["rgb_" + "to_yiq"](i)[0], 3)
    assert values(dataset) == [0, 2, 4]


CHANGES = {
    "a lambda": ("STEP = lambda: 1", "STEP()", "module.STEP = lambda: 2"),
    "a bound method": ("STEP = [1].copy", "STEP()[0]", "module.STEP = [2].copy"),
    "a default": ("def step(x=1): return x", "step()", "module.step.__defaults__ = (2,)"),
    "a function's attribute": ("def step(): pass\nstep.x = 1", "step.x", "module.step.x = 2"),
    "a nested class": ("class A:\n class B: x = 1", "A.B.x", "module.A.B.x = 2"),
    "a dict's order": ("ORDER = {1: 0, 2: 0}", "next(iter(ORDER))", "module.ORDER[1] = module.ORDER.pop(1)"),
    "a deleted variable": ("EXTRA = 1", "globals().get('EXTRA', 2)", "del module.EXTRA"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_variable_is_never_taken_for_unchanged(spawn, helper, change):
    top, item, statement = CHANGES[change]
    module = helper(f"{top}\ndef item(i): return {item}")
    assert values(Items(module.item, 1)) == [1]
    exec(statement, {"module": module, "__name__": __name__})
    assert values(Items(module.item, 1)) == [2]


def test_a_flag_that_an_instance_has_gained_is_not_sent(spawn, helper):
    module = helper("""
        import mimetypes
        class Once:
            done = False
            def __call__(self, i):
                if not self.done:
                    mimetypes.add_type("image/scan", ".set-up-once")
                    self.done = True
        set_up = Once()
        def item(i): return set_up(i) or mimetypes.guess_type("a.set-up-once")[0]
    """)
    assert [module.item(0)] == values(Items(module.item, 1)) == ["image/scan"]


def test_an_array_arrives_with_the_layout_that_stock_gives(method):
    def item(i):
        return np.arange(40_000.0).reshape(200, 200).T[:: 1 + i]

    for i, array in enumerate(values(Items(item, 2))):
        assert array.strides == pickle.loads(pickle.dumps(item(i))).strides and np.array_equal(array, item(i))
