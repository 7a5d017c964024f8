"""Random programs whose items have effects: on files, maps, tensors, threads, generators, libraries and logs.

`random_programs.py` runs these beside its own. Each has one kind of effect, under a random loader and start method.
It observes its batches, and what is left on disk and in its objects afterwards.
"""

import importlib
import multiprocessing
import random
import sys
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from fastai.data.load import DataLoader as FastaiLoader


class Kind(NamedTuple):
    """Lines of the user's module. `main` and `undo` run in the main process alone, around the two epochs."""

    item: str
    init: str = ""
    top: str = ""
    main: str = ""
    undo: str = ""
    after: str = "None"
    is_stream: bool = False
    follows_stock: bool = False  # Where the references differ: `num_workers=0` would write, or is out of reach.
    refusal: str = ""  # What an error must say, if there is one where stock's result is not that of `num_workers=0`.


RECORDS = "DATA.write_bytes(b''.join(b'%03d\\n' % i for i in range(4000)))\n"
LINES = "sorted(DATA.read_text().split())"
WRITE_SLOWLY = "def save(i):\n with open(DATA, 'a') as file:\n  time.sleep(0.2)\n  print(i, file=file)"
LOG_TO_A_FILE = "log = logging.getLogger(__name__)\nlog.propagate = False\n"
HANDLER = "log.addHandler(logging.FileHandler(DATA))\n"
TAG = "def tag(record):\n record.msg = '+' + record.msg\n return True\n"
AS_JSON = "class Whole(logging.Formatter):\n def format(self, r): return f'{r.msg}|{r.args}|{bool(r.exc_info)}'\n"
LOG_AN_ERROR = "try: 1 / 0\nexcept ZeroDivisionError: log.exception('item:%d', i)\nreturn i"
ODD = "class Odd(UserWarning):\n def __init__(self, i, j): super().__init__(f'{i} and {j}')\n"


def patched(replacement):
    return Kind(
        "return importlib.import_module('color' + 'sys').rgb_to_yiq(i, 0, 0)[0]",
        top="def halved(*rgb): return [rgb[0] / 2]\nclass Doubled:\n def __call__(self, *rgb): return [2 * rgb[0]]",
        main=f"import colorsys\noriginal = colorsys.rgb_to_yiq\nsetattr(colorsys, 'rgb_' + 'to_yiq', {replacement})",
        undo="colorsys.rgb_to_yiq = original",
    )


KINDS = {
    "a file that is read by seeking": Kind(
        "self.file.seek(2400 * i)\ntime.sleep(0.01)\nreturn int(self.file.read(4))",
        RECORDS + "self.file = open(DATA, 'rb', buffering=0)",
    ),
    "an updatable file that is read by seeking": Kind(
        "self.file.seek(2400 * i)\ntime.sleep(0.01)\nreturn int(self.file.read(4))",
        RECORDS + "self.file = open(DATA, 'r+b', buffering=0)",
        refusal="per_worker",
    ),
    "a stream that seeks": Kind(
        "self.file.seek(2400 * i)\ntime.sleep(0.01)\nreturn int(self.file.readline())",
        RECORDS + "self.file = open(DATA)",
        is_stream=True,
    ),
    "a stream that reads on": Kind(
        "return int(self.file.read(4))",
        RECORDS + "self.file = open(DATA, 'rb', buffering=0)",
        is_stream=True,
        refusal="no seek",
    ),
    "items that read on": Kind(
        "return int(self.file.read(4))", RECORDS + "self.file = open(DATA, 'rb', buffering=0)", refusal="no seek"
    ),
    "a file that is written": Kind(
        "self.file.write(b'%d\\n' % i)\nself.file.flush()\nreturn i",
        "self.file = open(DATA, 'w+b')",
        after=LINES,
        refusal="per_worker",
    ),
    "lines with no flush": Kind(
        "self.file = self.file or open(DATA, 'a')\nprint(i, file=self.file)\nreturn i",
        "self.file = None",
        after=f"items.file and items.file.flush() or {LINES}",
    ),
    "a map that items edit": Kind(
        "row = np.asarray(self.rows[i])\nrow += 1\nreturn float(row[0])",
        "self.rows = np.memmap(DATA, np.float32, 'w+', shape=(6, 2))",
        after="np.fromfile(DATA, np.float32).tolist()",
        follows_stock=True,
    ),
    "a module's map that items fill": Kind(
        "ROWS[i] = i\nreturn i",
        top="if not DATA.exists(): DATA.write_bytes(bytes(24))\nROWS = np.memmap(DATA, np.float32)",
        after="np.fromfile(DATA, np.float32).tolist()",
    ),
    "a tensor that items write": Kind(
        "self.visits[i] += 1\nreturn i",
        "self.visits = torch.zeros(6)",
        after="items.visits.tolist()",
        follows_stock=True,
    ),
    "a module's tensor that items write": Kind(
        "VISITS[i] = 1\nreturn i", top="VISITS = torch.zeros(6)", after="VISITS.tolist()", follows_stock=True
    ),
    "a thread that writes": Kind(
        "threading.Thread(target=save, args=(i,)).start()\nreturn i", top=WRITE_SLOWLY, after="lines_when(12)"
    ),
    "an executor that writes": Kind(
        "self.pool = self.pool or concurrent.futures.ThreadPoolExecutor(6)\nself.pool.submit(save, i)\nreturn i",
        "self.pool = None",
        top=WRITE_SLOWLY,
        after="lines_when(12)",
    ),
    "a subprocess that writes": Kind(
        "code = f'import time; time.sleep(1.5); print({i}, file=open({str(DATA)!r}, \"a\"))'\n"
        "if i == 0: subprocess.Popen([sys.executable, '-S', '-c', code])\nreturn i",
        after="lines_when(2)",
    ),
    "a generator that items only read": Kind(
        "return int(np.random.Generator(self.base.jumped(i)).integers(10**6))", "self.base = np.random.PCG64(0)"
    ),
    "a generator whose seed items read": Kind(
        "return self.base.initial_seed() + i", "self.base = torch.Generator().manual_seed(5)"
    ),
    "a generator that builds a table once": Kind(
        "self.order = self.order or self.rng.sample(range(99), 6)\nreturn self.order[i]",
        "self.rng, self.order = random.Random(0), None",
    ),
    "a generator that items advance": Kind(
        "return self.rng.random()", "self.rng = random.Random(0)", after="len({*EPOCHS[1], EPOCHS[0][0]})"
    ),
    "a library's function, by a function": patched("project.halved"),
    "a library's function, by an instance": patched("project.Doubled()"),
    "a library's function, by a partial": patched("project.functools.partial(original, 7)")._replace(
        item="return importlib.import_module('color' + 'sys').rgb_to_yiq(i, 0)[0]"
    ),
    "a library's setting": Kind(
        "import colorsys\nreturn colorsys.ONE_THIRD + i",
        top="def set_up(value):\n import colorsys\n colorsys.ONE_THIRD = value",
        main="project.set_up(5.0)",
        undo="project.set_up(1 / 3)",
    ),
    "a handler of the module": Kind(
        "log.warning('item:%d', i)\nreturn i", top=LOG_TO_A_FILE + HANDLER + TAG + "log.addFilter(tag)", after=LINES
    ),
    "a handler of the main process": Kind(
        LOG_AN_ERROR,
        top=LOG_TO_A_FILE + AS_JSON + TAG + "log.addFilter(tag)",
        main="import logging\nhandler = logging.FileHandler(project.DATA)\n"
        "handler.setFormatter(project.Whole())\nproject.log.addHandler(handler)",
        after=LINES,
    ),
    "a warning with arguments": Kind(
        "warnings.warn(Odd(i, 1))\nreturn i",
        top=ODD,
        main="warnings.simplefilter('ignore', project.Odd)",
    ),
    "a warning that is made an error": Kind(
        "try: warnings.warn(Odd(i, 1))\nexcept Odd: return -i\nreturn i",
        top=ODD,
        main="warnings.simplefilter('error', project.Odd)",
    ),
    "a warning that an item lets through": Kind(
        "with warnings.catch_warnings():\n warnings.simplefilter('always')\n warnings.warn(Odd(i, 1))\nreturn i",
        top=ODD,
        main="warnings.simplefilter('error', project.Odd)",
    ),
}
MODULE = """
import concurrent.futures, functools, importlib, logging, pathlib, random, subprocess, sys, threading, time, warnings
import numpy as np, torch
DATA, EPOCHS = pathlib.Path(__file__).with_suffix(".data"), []
def lines_when(count):
    deadline = time.monotonic() + 5
    while not (DATA.exists() and len(DATA.read_text().split()) >= count) and time.monotonic() < deadline:
        time.sleep(0.05)
    return sorted(DATA.read_text().split()) if DATA.exists() else []
{top}
class Items:
    def __init__(self):
{init}
    def __len__(self): return 6
    def __getitem__(self, i):
{item}
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items): self.items = items
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for i in range(info.id, 6, info.num_workers) if info else range(6):
            yield self.items[i]
"""


def load_twice(plan, kind, project, items, side):
    options = {"num_workers": 0 if side == "serial" else plan["workers"]}
    if plan["loader"] == "torch" or kind.is_stream:
        loader = torch.utils.data.DataLoader(project.Stream(items) if kind.is_stream else items, None, **options)
    else:
        loader = FastaiLoader(items, persistent_workers=plan["loader"] == "fastai, kept", **options)
    return [[float(value) for value in loader] for _ in range(2)]


def program(seed, side, methods):
    choose = random.Random(f"effects {seed}").choice
    plan = {
        "kind": list(KINDS)[seed % len(KINDS)],
        "loader": choose(["torch", "fastai", "fastai, kept"]),
        "workers": choose([1, 2]),
        "method": choose([each for each in methods if each != "spawn"] or methods),
    }
    kind, name = KINDS[plan["kind"]], f"{side}_effects_{seed}"
    init, item = (textwrap.indent(text or "pass", " " * 8) for text in (kind.init, kind.item))
    Path(f"{name}.py").write_text(MODULE.format(top=kind.top, init=init, item=item))
    importlib.invalidate_caches()
    multiprocessing.set_start_method(plan["method"], force=True)
    project = importlib.import_module(name)
    items, variables = project.Items(), {"project": project, "warnings": warnings}
    with warnings.catch_warnings(record=True) as said:
        exec(kind.main, variables)
        try:
            project.EPOCHS += load_twice(plan, kind, project, items, side)
            after = eval(kind.after, vars(project) | {"items": items})
            # Workers that share a position take its records in any order. Fresh draws are judged by `after` alone.
            epochs = [] if "advance" in plan["kind"] else project.EPOCHS
            seen = {"epochs": list(map(sorted, epochs)) if kind.refusal == "no seek" else epochs, "after": after}
        except Exception as error:
            seen = {"error": str(error)}
        exec(kind.undo, variables)
    del sys.modules[name]
    warned = [str(each.message) for each in said if type(each.message) is UserWarning]
    return {"plan": plan, "seen": seen, "warned": [text for text in warned if "DataLoader will create" not in text]}


def is_right(ours, serial, stock):
    """The oracle: stock's result or that of `num_workers=0`, and the second unless the kind says otherwise."""
    kind = KINDS[ours["plan"]["kind"]]
    if "error" in ours["seen"]:
        return bool(kind.refusal) and kind.refusal in ours["seen"]["error"] and stock["seen"] != serial["seen"]
    expected = stock if kind.follows_stock else serial
    return ours["seen"] == expected["seen"] and not ours["warned"]
