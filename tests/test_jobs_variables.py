"""A worker takes on what the program has changed in its modules, and is otherwise as its own imports make it."""

import os
import sys
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from fastai_mpfix.core import notices

from support import Items, kept, run_script

pytestmark = [pytest.mark.timeout(200), pytest.mark.usefixtures("spawn")]


@pytest.fixture(autouse=True)
def any_warning_is_an_error(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def first(dataset, **options):
    dataset = Items(dataset, 1) if callable(dataset) else dataset
    return next(iter(list(DataLoader(dataset, None, num_workers=1, collate_fn=lambda item: item, **options))))


def test_what_is_unchanged_is_not_loaded(helper):
    module = helper("""
        import os, tempfile
        class Table:
            def __init__(self): self.rows = list(range(5000))
            def __setstate__(self, state): raise RuntimeError("it was loaded")
        TABLE, MISSING, IMPORTER, SIZE = Table(), object(), os.getpid(), 1
        DEFAULTS = {"label": MISSING}
        def item(i): return len(TABLE.rows), DEFAULTS["label"] is MISSING, IMPORTER == os.getpid(), SIZE
    """)
    module.SIZE = 2
    assert first(module.item) == (5000, True, True, 2)


def test_what_an_import_makes_by_chance_is_the_main_process_s(helper):
    module = helper("import os\nCLASSES = list(set('abcdefghijk'))\ndef item(i): return CLASSES")
    assert first(module.item) == module.CLASSES


def test_one_object_stays_one_after_a_change(helper):
    module = helper("""
        import functools
        OPTIONS = {"size": 1, "flip": {"p": 0}}
        FLIP, read = OPTIONS["flip"], functools.partial(dict.get, OPTIONS)
        def set_up(_): OPTIONS["scale"] = FLIP["scale"] = 10
        class Rows:
            def __init__(self): self.options = OPTIONS
            def __len__(self): return 1
            def __getitem__(self, i, options=OPTIONS):
                return self.options is options is OPTIONS, read("size"), read("scale"), OPTIONS["flip"]
    """)
    module.OPTIONS["size"], module.FLIP["p"] = 2, 1
    assert first(module.Rows(), worker_init_fn=module.set_up) == (True, 2, 10, {"p": 1, "scale": 10})


def test_a_change_lasts_only_as_long_as_it_does_here_and_costs_no_worker(helper):
    module = helper("import os\nSIZE, SIZES = 1, [1]\ndef item(i): return os.getpid(), SIZE, SIZES[0]")
    loader = kept(module.item)
    [(pid, *_)] = loader
    for size in (2, 1):
        module.SIZE = module.SIZES[0] = size
        assert list(loader) == [(pid, size, size)]


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


@pytest.mark.parametrize("make", [Unloadable, lambda: (i for i in "ab")], ids=["does not load", "does not pickle"])
def test_a_change_that_cannot_be_sent_is_a_warning(helper, make):
    module = helper("SOURCE, SIZE, unused, ROWS = None, 1, None, (i for i in 'ab')\ndef item(i): return SOURCE, SIZE")
    vars(module).update(SOURCE=make(), SIZE=2, unused=make())
    with pytest.warns(UserWarning, match=r"\.SOURCE` cannot be sent.*on_worker_start") as said:
        assert first(module.item) == (None, 2)
    assert len(said) == 1


def test_a_flag_beside_a_setting(helper):
    module = helper("""
        import mimetypes
        STATE = {"ready": False, "size": 1}
        def is_ready(): return STATE["ready"]
        def set_up():
            mimetypes.add_type("image/scan", "." + __name__)
            STATE["ready"] = True
        def item(i):
            if not is_ready(): set_up()
            return mimetypes.guess_type("a." + __name__)[0], STATE["size"]
    """)
    module.STATE["size"] = 2
    assert module.item(0) == first(module.item) == first(module.item) == ("image/scan", 2)


def test_a_cache_that_the_import_filled_follows_the_program_s_clearing(helper):
    module = helper(
        "import functools\nSIZE = 1\nsize = functools.cache(lambda: SIZE)\nsize()\ndef item(i): return size()"
    )
    module.SIZE = 2
    assert first(module.item) == module.item(0) == 1
    module.size.cache_clear()
    assert first(module.item) == 2


def test_per_worker_at_the_top_of_a_module_costs_no_worker(helper):
    module = helper("""
        import os, fastai_mpfix
        FILE = fastai_mpfix.per_worker(open, __file__)
        def item(i): return os.getpid(), FILE.read(3)
    """)
    loader = kept(module.item)
    assert list(loader) == list(loader)


def test_a_module_that_only_a_text_names(helper):
    module = helper("TABLE = list(range(5000))")
    module.TABLE[0], name = 7, module.__name__
    assert first(lambda i: __import__(name).TABLE[0]) == 7


SCRIPT = """
import html, mimetypes, multiprocessing, os, sys, numpy, torch, fastai_mpfix
from html.entities import html5 as TABLE
multiprocessing.set_start_method({method!r}, force=True)
class Rows:
    def __init__(self): self.first = print(file=log) or int(LARGE[0])
    def report(self): print("rows", file=log)
    def __len__(self): return 1
    def __getitem__(self, i): return self.read()
    def read(self): return item(), "LARGE" in vars(sys.modules["__main__"])
def run(): print(*torch.utils.data.DataLoader(Rows(), None, num_workers=1, collate_fn=str))
"""


def test_a_script_s_flags_and_unused_globals(spawn, tmp_path):
    code = """
        ready = False
        class Once: done = False
        def item():
            global ready
            if not ready:
                mimetypes.add_type("image/a", ".a" + str(len(mimetypes.types_map)))
                ready = True
            if not Once.done:
                mimetypes.add_type("image/b", ".bb")
                Once.done = True
            TABLE["mine;"] = "found"
            count = list(mimetypes.types_map.values()).count("image/a")
            return count, ".bb" in mimetypes.types_map, html.unescape("&mine;")
        if __name__ == "__main__":
            log, LARGE = open("log", "w"), numpy.zeros(100_000)
            item(), run(), run()
    """
    printed = run_script(tmp_path, code, prelude=SCRIPT.format(method=spawn), quiet=True)
    assert printed.splitlines() == ["((1, True, 'found'), False)"] * 2


def test_a_notebook_s_globals_by_text_and_those_of_a_constructor_that_items_call(spawn, tmp_path):
    code = """
        log, LARGE, GAIN_0, LEVELS = open("log", "w"), numpy.zeros(100_000), 3, numpy.ones(100_000)
        class Sample:
            def __init__(self): self.level = int(LEVELS[0])
        KEPT = Sample()
        def item(): return KEPT.level, make().level, by_text(0)
        def make(): return Sample()
        def by_text(i): return globals()[f"GAIN_{i}"] + eval("len(LEVELS)") + globals()[f"_BIAS_{i}"]
        _BIAS_0 = 20
        run()
    """
    printed = run_script(tmp_path, code, prelude=SCRIPT.format(method=spawn), quiet=True)
    assert printed.strip() == "((1, 1, 100023), True)"  # Code that computes a name may read any global.


def test_a_global_that_only_exec_reads(spawn, tmp_path):
    code = """
        log, LARGE, ROWS = open("log", "w"), [0], numpy.ones(50_000)
        def item():
            found = []
            exec("found.append(len(ROWS))")
            return found
        run()
    """
    assert run_script(tmp_path, code, prelude=SCRIPT.format(method=spawn), quiet=True).startswith("([50000], ")


def test_the_globals_of_a_constructor_that_a_class_method_calls(spawn, tmp_path):
    code = """
        log, LARGE, LEVELS = open("log", "w"), [0], numpy.ones(100_000)
        class Sample:
            def __init__(self): self.level = int(LEVELS[0])
            @classmethod
            def another(cls): return cls()
        KEPT = Sample()
        def item(): return KEPT.another().level
        run()
    """
    assert run_script(tmp_path, code, prelude=SCRIPT.format(method=spawn), quiet=True).startswith("(1, ")


def test_the_globals_of_a_constructor_that_no_code_names(spawn, tmp_path):
    code = """
        log, LARGE = open("log", "w"), numpy.zeros(100_000)
        ONES, TWOS, THREES, FOURS = (numpy.full(100_000, level) for level in (1, 2, 3, 4))
        class Listed:
            def __init__(self): self.level = int(ONES[0])
        class Aliased:
            def __init__(self): self.level = int(TWOS[0])
        class Held:
            def __init__(self): self.level = int(THREES[0])
        class Base:
            def __init__(self, items=()): self.level = int(FOURS[0])
        class Collated(Base, list): pass
        KEPT = [Listed(), Aliased(), Held(), Collated()]
        KINDS, Other = {"a": Listed}, Aliased
        def levels(rows): return KINDS["a"]().level, Other().level, rows.factory().level, remade(KEPT[3]).level
        def remade(row): return getattr(row, "__class__")()  # As a library would, whose code is not read.
        Rows.read = lambda rows: (levels(rows), "LARGE" in vars(sys.modules["__main__"]))
        rows = Rows()
        rows.sample, rows.factory = KEPT, Held
        print(*torch.utils.data.DataLoader(rows, None, num_workers=1, collate_fn=str))
    """
    printed = run_script(tmp_path, code, prelude=SCRIPT.format(method=spawn), quiet=True)
    assert printed.strip() == "((1, 2, 3, 4), False)"


def test_a_library_outside_site_packages_is_known_by_its_record(tmp_path, monkeypatch):
    from fastai_mpfix.core.origins import is_library_file

    (tmp_path / "scans-1.0.dist-info").mkdir()
    (tmp_path / "scans-1.0.dist-info" / "RECORD").write_text("scans.py,,\n")
    (tmp_path / "scans.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert is_library_file(str(tmp_path / "scans.py")) and not is_library_file(str(tmp_path / "train.py"))


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_tensor_edited_during_a_loop_reaches_workers(size):
    dataset = Items(None, 40, level=torch.zeros(size))
    dataset.make = lambda i: dataset.level[0].item()
    levels = [(level, dataset.level.fill_(1))[0] for level in DataLoader(dataset, None, num_workers=1)]
    assert (levels[0], levels[-1]) == (0, 1)


def test_a_module_that_an_item_imports_has_its_settings_and_costs_no_worker(helper):
    module = helper("SIZES = [1]")
    module.SIZES[0], name = 2, module.__name__
    loader = kept(lambda i: (os.getpid(), __import__(name).SIZES[0]))
    [(pid, size)] = loader
    assert size == 2 and list(loader) == [(pid, 2)]


def test_a_module_that_only_gave_the_dataset_its_items_is_not_imported(helper):
    module = helper("NAMES = ['a']")
    names, name = module.NAMES, module.__name__
    assert first(lambda i: (names, name in sys.modules)) == (["a"], False)


def test_an_object_that_cannot_be_inspected_fails_no_loop(helper):
    module = helper("""
        class Unbound(list):
            def __iter__(self): raise RuntimeError("working outside of a context")
        CURRENT, SIZE = Unbound(), 1
        def item(i): return SIZE
    """)
    module.SIZE = 2  # Only a change makes the worker look into the other variables.
    assert list(DataLoader([0], None, num_workers=1, collate_fn=module.item)) == [2]  # The job does not use it.
    assert first(module.item) == 2  # `Items` calls `vars`, so this job may use it, and pickling it fails.


def test_set_up_behind_a_key_runs_once_in_a_worker_after_it_has_run_here(helper, spawn):
    module = helper("""
        import os
        STATE = {"ready": False}
        def item(i):
            if not STATE["ready"]:
                os.times()
                os.set_up_count = getattr(os, "set_up_count", 0) + 1
                STATE["ready"] = True
            return os.set_up_count
    """)
    module.STATE["ready"] = True
    assert [first(module.item) for _ in range(2)] == [1, 1]
