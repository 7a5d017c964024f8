import random

import numpy as np
import pytest
import torch
from fastai.data.core import TfmdDL
from fastai.torch_core import set_seed
from torch.utils.data import DataLoader, IterableDataset

from fastai_mpfix import enable_mpfix
from fastai_mpfix.loaders.items.draws import find_generators

from support import Items, values


def from_torch(generator):
    return lambda: torch.rand(1, generator=generator).item()


DRAWS = {
    "numpy": lambda: np.random.default_rng(0).random,
    "legacy": lambda: np.random.RandomState(0).normal,
    "random": lambda: random.Random(0).random,
    "torch": lambda: from_torch(torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_draws_differ_repeat_and_stay_in_step(kind, method):
    def run():
        set_seed(1)
        image, mask = DRAWS[kind](), DRAWS[kind]()
        loader = DataLoader(Items(lambda i: (image(), mask()), 4), None, num_workers=2, collate_fn=tuple)
        return [*loader, *loader]

    pairs = run()
    assert len(set(pairs[1:])) == 7  # The first draw of each worker in the first loop is the same one.
    assert all(image == mask for image, mask in pairs) and run() == pairs


def test_a_global_generator_held_by_a_dataset(method):
    draws = np.random.rand, random.random
    rows = [row for _ in range(2) for row in values(Items(lambda i: [draw() for draw in draws], 4))]
    assert len({value for row in rows for value in row}) == 16


def test_a_fastai_transform_s_generator(method):
    draw = DRAWS["numpy"]()
    loader = TfmdDL(range(8), bs=2, shuffle=True, num_workers=2, after_item=lambda i: draw())
    assert len(set(torch.cat([*loader, *loader]).tolist())) == 15  # Each worker's very first draw is the same.


def test_worker_init_fn_has_the_last_word(method):
    generator = random.Random()
    drawn = values(Items(lambda i: generator.random(), 2), worker_init_fn=lambda _: generator.seed(5))
    assert drawn == [random.Random(5).random()] * 2


def test_streams_and_reseed_false_are_left_alone(method):
    generator = random.Random(3)

    class Stream(IterableDataset):
        def __iter__(self):
            yield generator.random()

    unseeded = [random.Random(3).random()] * 2
    assert values(Stream()) == unseeded
    enable_mpfix(reseed=False)
    try:
        assert values(Items(lambda i: generator.random(), 2)) == unseeded
    finally:
        enable_mpfix()


def test_a_generator_in_each_of_many_items_is_found():
    assert len(find_generators([[{"rng": random.Random()} for _ in range(3000)]])) == 3000


def test_a_generator_is_found_behind_many_records_of_the_user_s():
    shared, own = random.Random(), random.Random()

    class Record:
        def __init__(self, number):
            self.name, self.boxes = str(number), [[number, 1.0]]

    class Jittered(Record):
        def draw(self):
            return shared.random()

    records = [Record(number) for number in range(3000)]
    records[500], records[2500].boxes[0][1] = Jittered(0), own
    assert set(find_generators([records])) == {shared, own}
