"""Random programs around a module of the user's: its settings, aliases, set-up flags and caches, under any loader.

`random_programs.py` runs these beside its own. Each item is a row of `FIELDS`, and each field is judged by itself.
"""

import contextlib
import importlib
import multiprocessing
import random
import sys
import warnings
from pathlib import Path

import fastai.data.load
import numpy as np
import torch
from fastai.data.core import TfmdDL
from fastcore.basics import defaults

FIELDS = ["index", "setting", "alias", "set_up", "cache", "registry", "row", "draw"]

# For each kind: its source, and how the program changes it.
SETTINGS = {
    "variable": ("SIZE = 1\ndef setting(): return SIZE", "project.SIZE = level"),
    "setter": (
        "SIZE = 1\ndef configure(size):\n global SIZE\n if size != SIZE: SIZE = size\ndef setting(): return SIZE",
        "project.configure(size=level)",
    ),
    "lazy default": (
        "SIZE = None\ndef configure(size):\n global SIZE\n SIZE = size\n"
        "def setting():\n global SIZE\n if SIZE is None: SIZE = int('1')\n return SIZE",
        "project.configure(size=level)",
    ),
    "nested": (
        "ALL = {'a': {'size': 1}}\nA = ALL['a']\ndef setting(): return A['size']",
        "project.ALL['a']['size'] = level",
    ),
    "class": ("class Config: size = 1\ndef setting(): return Config.size", "project.Config.size = level"),
    "object": (
        "class Config:\n def __init__(self): self.size = 1\nCONFIG = Config()\ndef setting(): return CONFIG.size",
        "project.CONFIG.size = level",
    ),
    "array": ("SIZES = np.ones(3)\ndef setting(): return SIZES[1]", "project.SIZES[1] = level"),
    "model": (
        "MODEL = torch.nn.Embedding.from_pretrained(torch.ones(1, 1))\n"
        "def setting(): return MODEL(torch.tensor(0)).item()",
        "project.MODEL.weight.fill_(level)",
    ),
    "replaced under a default": (
        "SIZES = {'a': 1}\ndef setting(first=SIZES): return 100 * first['a'] + SIZES['a']",
        "project.SIZES = {'a': level}",
    ),
    "lambda of one line": (
        "BY_LEVEL = [lambda: 0, lambda: 1, lambda: 2, lambda: 3, lambda: 4]\nCHOSEN = BY_LEVEL[1]\n"
        "def setting(): return CHOSEN()",
        "project.CHOSEN = project.BY_LEVEL[level]",
    ),
    "bound method": ("GET = {0: 1}.get\ndef setting(): return GET(0)", "project.GET = {0: level}.get"),
    "keyword default": ("def setting(*, size=1): return size", "project.setting.__kwdefaults__['size'] = level"),
    "default": ("def setting(size=1): return size", "project.setting.__defaults__ = (level,)"),
    "function attribute": ("def setting(): return setting.size\nsetting.size = 1", "project.setting.size = level"),
    "nested class": (
        "class Config:\n class Data: size = 1\ndef setting(): return Config.Data.size",
        "project.Config.Data.size = level",
    ),
    "method": (
        "class Config:\n def size(self): return 1\n def other(self): return 9\ndef setting(): return Config().size()",
        "project.Config.size = project.Config.other",
    ),
    "order": (
        "SIZES = {1: 0, 2: 0, 3: 0, 4: 0}\ndef setting(): return list(SIZES)[-1]",
        "project.SIZES[level - 1] = project.SIZES.pop(level - 1)",
    ),
    "deleted": ("SIZE = 1\ndef setting(): return globals().get('SIZE', 7)", "vars(project).pop('SIZE', None)"),
    "finalized": (
        "class Store:\n def __init__(self, size): self.size = size\n def __del__(self): pass\n"
        "STORE = Store(1)\ndef setting(): return STORE.size",
        "project.STORE = project.Store(level)",
    ),
    "view": (
        "TABLE = torch.arange(9.0)\nROW = TABLE[1:2]\ndef setting(): return ROW.item()",
        "project.ROW = project.TABLE[level : level + 1]",
    ),
    "namesake of a flag": (
        "OPTIONS = {'ready': 1, 'done': 1}\ndef setting(): return OPTIONS['ready'] + OPTIONS['done']",
        "project.OPTIONS.update(ready=level, done=level)",
    ),
    "renamed": (
        "def setting(): return 1",
        "vars(project)[f'spare{level}'] = vars(project).pop(list(vars(project))[-1])",
    ),
}
ALIASES = {
    "none": "def alias(i): return 0",
    "default": "BOX = {}\ndef read(box=BOX): return box.pop('i', -1)\ndef alias(i):\n BOX['i'] = i\n return read()",
    "partial": "BOX = {}\nread = functools.partial(dict.pop, BOX, 'i', -1)\n"
    "def alias(i):\n BOX['i'] = i\n return read()",
    "library": "from html.entities import html5 as TABLE\n"
    "def alias(i):\n TABLE[NAME + ';'] = str(i)\n return len(html.unescape(f'&{NAME};'))",
}
SET_UPS = {
    "none": "def set_up(): install(is_again_ok=True)",
    "flag": "ready = False\ndef set_up():\n global ready\n if not ready:\n  install()\n  ready = True",
    "early return": "made = None\ndef set_up():\n global made\n if made is not None: return\n install()\n made = [1]",
    "key": "STATE = {'ready': False}\ndef set_up():\n if not STATE['ready']:\n  install()\n  STATE['ready'] = True",
    "set": "DONE = set()\ndef set_up():\n if NAME not in DONE:\n  install()\n  DONE.add(NAME)",
    "class": "class Once: done = False\ndef set_up():\n if not Once.done:\n  install()\n  Once.done = True",
    "closure": "def once(f):\n done = False\n def call():\n  nonlocal done\n  if not done: done, _ = True, f()\n"
    " return call\nset_up = once(install)",
    "attribute": "def set_up():\n if not getattr(set_up, 'done', False):\n  install()\n  set_up.done = True",
    "default": "def set_up(done=[]):\n if not done:\n  install()\n  done.append(1)",
    "instance": "class Once:\n done = False\n def __call__(self):\n  if not self.done:\n   install()\n"
    "   self.done = True\nset_up = Once()",
    "cached": "set_up = functools.cache(install)",
}
# For each kind: its source, and how the program clears it.
CACHES = {
    "none": ("def label(): return read_label()", ""),
    "dict": (
        "KNOWN = {}\ndef label():\n if 0 not in KNOWN: KNOWN[0] = read_label()\n return KNOWN[0]",
        "project.KNOWN.clear()",
    ),
    "default": (
        "def label(known=[]):\n if not known: known.append(read_label())\n return known[0]",
        "project.label.__defaults__[0].clear()",
    ),
    "closure": (
        "def memoize(f):\n known = {}\n def call(): return known.setdefault(0, f())\n return call, known.clear\n"
        "label, forget = memoize(read_label)",
        "project.forget()",
    ),
    "attribute": (
        "def label(): return vars(label).setdefault('known', read_label())",
        "vars(project.label).clear()",
    ),
    "lru_cache": ("label = functools.lru_cache(read_label)", "project.label.cache_clear()"),
    "linecache": ("def label(): return int(linecache.getline(str(LABEL), 1))", "project.linecache.clearcache()"),
}
MODULE = """
import functools, html, linecache, mimetypes, pathlib, random
import numpy as np, torch
NAME, LABEL = __name__.replace("_", ""), pathlib.Path(__file__).with_suffix(".txt")
def read_label(): return int(LABEL.read_text())
def install(is_again_ok=False):
    assert is_again_ok or "." + NAME not in mimetypes.types_map, "set-up ran twice"
    mimetypes.add_type("image/scan", "." + NAME)
@functools.cache
def steps(): return []
steps().append(abs)
{parts}
class Items:
    def __init__(self, edits): self.edits, self.rows = edits, np.full(12, 64.0)
    def __len__(self): return len(self.rows)
    def __getitem__(self, i):
        set_up()
        if self.edits: self.rows[i] /= 2
        is_set_up = mimetypes.guess_type("a." + NAME)[0] is not None
        draw = random.random() + np.random.rand() + torch.rand(()).item()
        return torch.tensor([i, setting(), alias(i), is_set_up, label(), len(steps()), self.rows[i], draw])
spare = 0
"""


@contextlib.contextmanager
def as_on(system):
    """fastai decides a loader's workers as it is built."""
    before = sys.platform, fastai.data.load.IN_NOTEBOOK, defaults.cpus
    sys.platform, fastai.data.load.IN_NOTEBOOK, defaults.cpus = system, system == "win32", 2
    try:
        yield
    finally:
        sys.platform, fastai.data.load.IN_NOTEBOOK, defaults.cpus = before


def build(plan, items, side):
    workers = 0 if side == "serial" else plan["workers"]
    if plan["loader"] == "torch":
        return torch.utils.data.DataLoader(items, 2, num_workers=workers)
    is_given = side == "serial" or plan["loader"] == "fastai"
    with as_on("linux" if is_given else plan["loader"]):
        return TfmdDL(items, bs=2, shuffle=plan["shuffle"], **({"num_workers": workers} if is_given else {}))


def program(seed, side, methods):
    choose = random.Random(f"project {seed}").choice
    plan = {
        "loader": choose(["torch", "torch", "fastai", "linux", "darwin", "win32"]),  # A system stands for no count.
        "workers": choose([1, 2]),
        "method": choose([*methods, *[each for each in methods if each == "forkserver"] * 2]),
        "shuffle": choose([False, True]),
        "edits": choose([False, False, False, True]),
        "setting": list(SETTINGS)[seed % len(SETTINGS)],
        "alias": choose(["none", *ALIASES]),
        "set_up": choose([*["none"] * 3, *SET_UPS]),
        "cache": choose([*["none"] * 3, *CACHES]),
        "before": [choose(["nothing", "change", "change", "look", "relabel"]) for _ in range(3)],
    }
    (setting, change), (cache, clear) = SETTINGS[plan["setting"]], CACHES[plan["cache"]]
    name, parts = f"{side}_{seed}", [setting, ALIASES[plan["alias"]], SET_UPS[plan["set_up"]], cache]
    Path(f"{name}.py").write_text(MODULE.format(parts="\n".join(parts)))
    Path(f"{name}.txt").write_text("0")
    importlib.invalidate_caches()
    project = importlib.import_module(name)
    # A fork server's worker imports the module afresh as a spawned one does, and starts in a fraction of the time.
    is_replaced = side == "stock" and plan["method"] == "spawn" and "forkserver" in methods
    multiprocessing.set_start_method("forkserver" if is_replaced else plan["method"], force=True)
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    items = project.Items(plan["edits"])
    loader, rows = build(plan, items, side), []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        try:
            for level, action in enumerate(plan["before"], 2):
                if action == "change":
                    exec(change, {"project": project, "level": level})
                elif action == "look":
                    items[0]
                elif action == "relabel":
                    project.LABEL.write_text(str(level))
                    exec(clear, {"project": project})
                rows += [row for batch in loader for row in batch.tolist()]
        except Exception as error:
            rows = [[repr(error)] * len(FIELDS)]
    del sys.modules[name]
    expected = "This DataLoader will create", "pass persistent_workers=True"
    warned = [str(each.message) for each in said if not any(text in str(each.message) for text in expected)]
    return {"plan": plan, "seen": dict(zip(FIELDS, zip(*rows))), "warned": warned}
