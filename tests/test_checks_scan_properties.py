"""`find_bad_items` agrees with the loop, over random datasets, samplers and collate functions.

If the loop runs and gives values that the loss can take, nothing is listed. If not, it runs once the listed items are
removed, and none of those is sound.
"""

import math
import random

import torch
from fastai.callback.data import PartialDL, WeightedDL
from fastai.data.all import DataLoaders, TfmdDL
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, WeightedRandomSampler, default_collate

from fastai_mpfix import find_bad_items
from fastai_mpfix.batches.comparison import leaves

CLASSES = 3
FLAWS = ["raises", "none", "nan", "inf", "longer", "wider", "text label", "big label", "no label", "extra field"]


def make_item(flaw, length, as_dict):
    if flaw == "raises":
        raise OSError("cannot read it")
    if flaw == "none":
        return None
    wave = torch.ones(length + (flaw == "longer") * 9, 2 + (flaw == "wider"))
    wave[0, 0] = {"nan": math.nan, "inf": -math.inf}.get(flaw, 1.0)
    item = {"wave": wave, "label": {"text label": "n/a", "big label": CLASSES}.get(flaw, 1)}
    if flaw == "no label":
        del item["label"]
    if flaw == "extra field" and as_dict:
        item["note"] = 1
    return item if as_dict else tuple(item.values())


class OneByOne:
    def __init__(self, recipes):
        self.recipes = recipes

    def __len__(self):
        return len(self.recipes)

    def __getitem__(self, key):
        return make_item(*self.recipes[key])


class AllAtOnce(OneByOne):
    def __getitems__(self, keys):
        return [make_item(*self.recipes[key]) for key in keys]


class ByList(OneByOne):
    def __getitem__(self, keys):
        return [make_item(*self.recipes[key]) for key in keys]


def strict(items):
    """torch's collation, which takes labels that are all text, or tuples that are all short. A loss would not."""
    batch = default_collate(items)
    assert (batch["label"] if isinstance(batch, dict) else batch[1]).dtype is torch.int64
    return batch


def dropping_none(items):
    kept = [item for item in items if item is not None]
    return strict(kept) if kept else []


def padding(items):
    pairs = [(item["wave"], item["label"]) if isinstance(item, dict) else item for item in items]
    return pad_sequence([wave for wave, _ in pairs], batch_first=True), torch.tensor([label for _, label in pairs])


def cleaning(items):
    waves, labels = padding(items)
    return waves.nan_to_num(), labels


class Program:
    """A random loader. `build` makes it again without some of its items."""

    def __init__(self, seed):
        chance = random.Random(seed)
        self.collate = chance.choice([strict, strict, dropping_none, padding, cleaning])
        self.size, self.drop_last = chance.choice([1, 2, 4, 5]), chance.random() < 0.3
        self.order = chance.choice(
            "in order,shuffled,names,subset,weighted,lists,buckets,fastai,fastai shuffled,partial,wgts".split(",")
        )
        self.dataset_class = ByList if self.order == "lists" else chance.choice([OneByOne, OneByOne, AllAtOnce])
        count, as_dict = chance.randint(20, 30), chance.random() < 0.5
        flaws = {key: chance.choice(FLAWS) for key in chance.sample(range(count), chance.choice([0, 1, 1, 2, 3]))}
        varies = self.collate in (padding, cleaning)
        self.recipes = {}
        for key in range(count):
            length = chance.randint(1, 6) if varies else 3 + (self.order == "buckets" and key >= 2 * self.size + 8)
            self.recipes[key] = flaws.get(key), length, as_dict
        self.unused = set(chance.sample(range(count), 3)) if self.order in ("subset", "weighted", "wgts") else set()
        self.flawed = set(flaws)

    def build(self, without=(), workers=0):
        keys = [key for key in self.recipes if key not in without]
        used = [key for key in keys if key not in self.unused]
        dataset = self.dataset_class(self.recipes)
        options = {"num_workers": workers, "drop_last": self.drop_last}
        if self.order.startswith(("fastai", "partial", "wgts")):
            options |= {"create_batch": self.collate, "retain": lambda batch, _: batch}
            dataset = OneByOne([self.recipes[key] for key in keys])
            if self.order == "partial":
                return PartialDL(dataset, self.size, partial_n=10, **options)
            if self.order == "wgts":
                return WeightedDL(dataset, self.size, [float(key in used) for key in keys], shuffle=True, **options)
            return TfmdDL(dataset, self.size, shuffle=self.order.endswith("shuffled"), **options)
        options["collate_fn"] = self.collate
        if self.order == "lists":
            return DataLoader(dataset, None, sampler=BatchSampler(keys, self.size, options.pop("drop_last")), **options)
        if self.order == "buckets":
            edge = 2 * self.size + 8
            buckets = [key for key in keys if key < edge], [key for key in keys if key >= edge]
            if self.collate in (strict, dropping_none):  # Two items alone do not show which of them is the odd one.
                batches = [bucket for bucket in buckets if bucket]
            else:
                batches = [batch for bucket in buckets for batch in BatchSampler(bucket, self.size, False)]
            return DataLoader(dataset, batch_sampler=batches, **options | {"drop_last": False})
        if self.order == "names":
            dataset = self.dataset_class({f"scan {key}": recipe for key, recipe in self.recipes.items()})
            return DataLoader(dataset, self.size, sampler=[f"scan {key}" for key in keys], **options)
        samplers = {
            "in order": keys,
            "shuffled": SubsetRandomSampler(keys),
            "subset": SubsetRandomSampler(used),
            "weighted": WeightedRandomSampler([key in used for key in self.recipes], 20),
        }
        return DataLoader(dataset, self.size, sampler=samplers[self.order], **options)


def runs(loader, epochs=25):
    """Whether many epochs give only what a loss can take. One epoch of a random order may miss a bad item."""
    try:
        batches = [batch for _ in range(epochs) for batch in loader]
    except Exception:
        return False
    tensors = [leaf for _, leaf in leaves(batches) if isinstance(leaf, torch.Tensor)]
    labels = [batch[-1] for batch in batches if isinstance(batch, (list, tuple)) and batch]
    return all(each.isfinite().all() for each in tensors) and all(each.max() < CLASSES for each in labels)


def agrees_with_the_loop(seed, workers):
    random.seed(seed), torch.manual_seed(seed)
    program = Program(seed)
    dls = DataLoaders(program.build(workers=workers))
    dls.vocab = list("abc")
    found = find_bad_items(dls)
    listed = {int(str(key).removeprefix("scan ")) for key in found.items}
    if runs(program.build()) and runs(program.build(), 100 * bool(listed)):
        assert found.ok, (seed, found)
        return False
    assert listed and listed <= program.flawed - program.unused, (seed, found)
    assert runs(program.build(without=listed)), (seed, found)
    assert not found.pipeline_faults, (seed, found)
    return True


def test_without_workers(request):
    count = 5 * request.config.getoption("--programs")
    assert {agrees_with_the_loop(seed, 0) for seed in range(count)} == {True, False}


def test_with_workers(method):
    assert {agrees_with_the_loop(seed, 2) for seed in range(5)} == {True, False}
