"""Builds small programs from seeds, and prints what each observes: `random_programs.py SIDE COUNT`, as JSON.

SIDE is `serial` (no package, no workers), `stock` (no package, workers) or `ours`. It has no main guard, so spawned
workers get its definitions by value, as from a notebook. Each seed gives three programs: one here, around a dataset's
contents and its batches; one of `random_projects.py`, around a module of the user's; and one of `random_effects.py`.
"""

import gc
import hashlib
import json
import multiprocessing
import os
import random
import sqlite3
import sys
import warnings

import numpy as np
import random_effects
import random_projects
import torch
from torch.utils import data

SIDE, COUNT = sys.argv[1], int(sys.argv[2])
if SIDE == "ours":
    import fastai_mpfix  # noqa: F401
warnings.filterwarnings("ignore", "This DataLoader will create")
warnings.filterwarnings("ignore", "The given NumPy array is not writable")
METHODS = [each for each in multiprocessing.get_all_start_methods() if (sys.platform, each) != ("darwin", "fork")]

# A fork server's worker is sent the same job as a spawned one, and starts in a fraction of the time.
LIKELY_METHODS = [*METHODS, *[each for each in METHODS if each != "spawn"] * 20]


class Tagged(torch.Tensor):
    pass


def contents(kind, count, width, name):
    """What holds the rows; a function that reads one; and one that edits the first in place."""
    rows = np.arange(count * width, dtype=np.float32).reshape(count, width) % 251

    def set_first(table, level):
        table[0][0] = level

    if kind == "text":
        with open(name, "wb") as file:
            file.write(b"".join(b"%04d\r\n" % i for i in range(count)))
        return open(name, newline=""), lambda file, i: [file.seek(6 * i), *map(ord, file.readline())], None
    if kind == "sqlite":
        database = sqlite3.connect(name)
        database.executescript("create table rows (n); insert into rows values (3), (4)")
        return database, lambda database, i: database.execute("select sum(n) * ? from rows", (i,)).fetchone(), None
    if kind == "memmap":
        np.save(name, rows)
        return np.load(f"{name}.npy", mmap_mode="r+"), lambda table, i: table[i], set_first
    if kind == "names":
        names = [str(i) for i in range(2000)]
        return names, lambda names, i: [float(names[i])], lambda names, level: names.__setitem__(0, str(level))
    table = {
        "array": lambda: rows,
        "columns": lambda: np.asfortranarray(rows),
        "tensor": lambda: torch.tensor(rows),
        "from_numpy": lambda: torch.from_numpy(rows),
        "arrays": lambda: [row.copy() for row in rows],
        "tensors": lambda: {i: torch.tensor(row) for i, row in enumerate(rows)},
    }[kind]()
    return table, lambda table, i: np.asarray(table[i]) if kind != "tensor" else table[i].tolist(), set_first


ITEMS = {
    "tensor": lambda row, i: torch.tensor(row),
    "pair": lambda row, i: (torch.tensor(row), i),
    "dict": lambda row, i: {"x": row.copy(), "name": f"item {i}", "half": torch.tensor(row).half()},
    "strided": lambda row, i: torch.tensor(row).repeat(2, 2).T[::2],
    "empty": lambda row, i: (torch.zeros(0, 3), np.float64(i), i % 2 == 0),
    "subclass": lambda row, i: torch.tensor(row).as_subclass(Tagged),
    "random": lambda row, i: (torch.rand(2), np.random.rand(), random.random()),
}


def with_views(items):
    batch = torch.tensor(np.stack([np.asarray(first_leaf(item)).ravel() for item in items]))
    return {"all": batch, "half": batch[:, ::2], "first": batch[0], "array": batch.numpy().copy()}


def first_leaf(item):
    return first_leaf(next(iter(item.values() if isinstance(item, dict) else item))) if is_nested(item) else item


def is_nested(value):
    return isinstance(value, (dict, list, tuple))


def leaves(value):
    if not is_nested(value):
        return [value]
    return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]


def describe(value):
    if isinstance(value, dict):
        return {key: describe(part) for key, part in value.items()}
    if is_nested(value):
        return [type(value).__name__, *map(describe, value)]
    if isinstance(value, (torch.Tensor, np.ndarray)):
        array = value if isinstance(value, np.ndarray) else value.clone().numpy()
        return f"{type(value).__name__} {array.dtype} {array.shape} {hashlib.md5(array.tobytes()).hexdigest()[:8]}"
    return repr(value)


class Rows(data.Dataset):
    def __init__(self, table, read, item, count):
        self.table, self.read, self.item, self.count = table, read, item, count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.item(np.array(self.read(self.table, int(i)), np.float32), int(i))


class Stream(data.IterableDataset):
    """Each worker takes whole batches in turn, so that the order is that of no workers."""

    def __init__(self, rows, size):
        self.rows, self.size = rows, size

    def __iter__(self):
        info = data.get_worker_info()
        mine = [i for i in range(len(self.rows)) if not info or i // self.size % info.num_workers == info.id]
        return (self.rows[i] for i in mine)


def use(batch, action, kept):
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]
    arrays = [leaf for leaf in leaves(batch) if isinstance(leaf, np.ndarray)]
    if action == "edit":
        for each in tensors[:1] + arrays:
            each *= each
    elif action == "keep":
        kept.append(batch)
    elif action == "keep a slice":
        kept += [each[:1] for each in tensors + arrays if each.ndim]
    elif action in ("keep an array", "share"):
        # Without workers, torch itself frees the memory under an array when the tensor is shared.
        kept += [each.numpy().copy() if SIDE == "serial" else each.numpy() for each in tensors]
        for each in tensors if action == "share" else ():
            each.share_memory_()


def between_epochs(action, loader, rows, edit, epoch):
    if action == "edit" and edit:
        edit(rows.table, 300 + epoch)
    elif action == "another item":
        rows.item = ITEMS["pair"]
    elif action == "collect":
        gc.collect()
    elif action == "peek":
        next(iter(loader), None)
    elif action == "fork" and "fork" in METHODS:
        child = multiprocessing.get_context("fork").Process(target=gc.collect)
        child.start()
        child.join()


def program(seed):
    choose = random.Random(seed).choice
    plan = {
        "contents": choose("array columns tensor from_numpy arrays tensors names text sqlite memmap".split()),
        "count": choose([1, 7, 24]),
        "width": choose([3, 600, 40_000, 100_000]),
        "item": choose(list(ITEMS)),
        "order": choose(["in order", "shuffled", "tensor", "weighted", "batches", "stream"]),
        "size": choose([None, 1, 4]),
        "drop_last": choose([False, True]),
        "collate": choose(["default", "default", "list", "views"]),
        "workers": choose([1, 2, 3]),
        "method": choose(LIKELY_METHODS),
        "persistent": choose([False, False, True]),
        "prefetch": choose([1, 2, 5]),
        "timeout": choose([0, 100]),
        "use": [choose(["edit", "keep", "keep a slice", "keep an array", "share", "drop"]) for _ in range(3)],
        "stop": [choose([None, None, 1]) for _ in range(3)],
        "between": [choose(["edit", "edit", "another item", "collect", "peek", "fork"]) for _ in range(3)],
    }
    if SIDE == "stock" and plan["contents"] == "text":
        return None  # Its workers share one position, so they read wrong lines, and now and then fail.
    count, size, generator = plan["count"], plan["size"], torch.Generator()
    table, read, edit = contents(plan["contents"], count, plan["width"], f"{SIDE}{seed}")
    rows = Rows(table, read, ITEMS[plan["item"]], count)
    options = {"batch_size": size, "drop_last": plan["drop_last"] and size is not None}
    options |= {
        "in order": {},
        "stream": {},
        "shuffled": {"sampler": data.RandomSampler(rows, generator=generator)},
        "tensor": {"sampler": data.SubsetRandomSampler(torch.arange(count), generator=generator)},
        "weighted": {"sampler": data.WeightedRandomSampler([1.0] * count, 9, generator=generator)},
        "batches": {"batch_sampler": [[0], [count - 1] * 3, list(range(count))], "batch_size": 1, "drop_last": False},
    }[plan["order"]]
    if options["batch_size"] is not None:
        options["collate_fn"] = {"default": None, "list": list, "views": with_views}[plan["collate"]]
    if SIDE != "serial":
        options |= {"num_workers": plan["workers"], "persistent_workers": plan["persistent"]}
        options |= {"prefetch_factor": plan["prefetch"], "timeout": plan["timeout"]}
        options["multiprocessing_context"] = plan["method"] if SIDE == "ours" else "fork"
    loader = data.DataLoader(Stream(rows, size or 1) if plan["order"] == "stream" else rows, **options)
    seen, kept = [], []
    for epoch in range(3):
        torch.manual_seed(epoch), generator.manual_seed(epoch)
        for i, batch in enumerate(loader):
            use(batch, plan["use"][epoch], kept)
            seen.append(describe(batch))
            if i == plan["stop"][epoch]:
                break
        if not plan["persistent"] or plan["between"][epoch] not in ("edit", "another item"):
            between_epochs(plan["between"][epoch], loader, rows, edit, epoch)
    if hasattr(table, "close"):
        table.close()
    return {"plan": plan, "seen": seen + [describe(kept)]}


programs = [program(seed) for seed in range(COUNT)]
sys.path.insert(0, os.getcwd())
if SIDE == "stock":
    del __file__  # Or its workers would run this script again.
    multiprocessing.set_forkserver_preload(["fastai.data.core"])
projects = [random_projects.program(seed, SIDE, LIKELY_METHODS) for seed in range(COUNT)]
effects = [random_effects.program(seed, SIDE, METHODS) for seed in range(COUNT)]
json.dump({"programs": programs, "projects": projects, "effects": effects}, sys.stdout)
