"""In a real kernel, under spawn."""

import os
import time

import pytest

from support import METHODS, SPAWNED, Kernel, posix_only


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel, since each new interpreter is dear.

    What a cell does stays in it. So only this file's tests share it, whose order is the same in every run.
    """
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    kernel.run(f"""
        from fastai.vision.all import *
        from fastai_mpfix import *
        from torch.utils.data import DataLoader as TorchLoader
        multiprocessing.set_start_method("{SPAWNED}", force=True)
    """)
    yield kernel
    kernel.close()


def test_training_on_images(kernel, digits):
    kernel.run("""
        class Digit(TensorImage): pass
        def reader(top): return lambda path: Digit(tensor(np.array(Image.open(path)))[None] / top, top=top)
    """)
    kernel.run(f"""
        import psutil
        from fastai_mpfix.demo import small_cnn
        set_seed(0)
        block = DataBlock(
            (TransformBlock(type_tfms=reader(240)), CategoryBlock), get_items=lambda p: get_image_files(p).sorted(),
            get_y=lambda path: path.parent.name, splitter=RandomSplitter(seed=0),
        )
        dls = block.dataloaders({str(digits)!r}, num_workers=2)
        learn = Learner(dls, small_cnn(), metrics=accuracy, cbs=PickleCheckCallback(strict=True))
    """)
    kernel.run("learn.lr_find(num_it=30, show_plot=False)\nlearn.fit_one_cycle(2, 1e-2)")
    kernel.run("""
        assert learn.recorder.values[-1][-1] > 0.9 and len(psutil.Process().children()) >= 2
        images, _ = first(dls.valid)
        assert type(images) is Digit and images.top == 240
        learn.export("digits.pkl")
        assert load_learner("digits.pkl").predict(dls.valid.items[0])[0] == learn.predict(dls.valid.items[0])[0]
    """)


def test_redefined_cells_and_globals(kernel):
    kernel.run("""
        GAIN, TABLE = 1, np.zeros(100_000)
        def level(i): return i * GAIN + int(TABLE[7])
        class Levels:
            offset = 0
            def __len__(self): return 4
            def __getitem__(self, i): return level(i) + self.offset
        loader = TorchLoader(Levels(), None, num_workers=2)
        assert list(loader) == [0, 1, 2, 3]
    """)
    kernel.run("GAIN = 2\nassert list(loader) == [0, 2, 4, 6]")
    kernel.run("TABLE[7] = 1; Levels.offset = 10\nassert list(loader) == [11, 13, 15, 17]")
    kernel.run("def level(i): return -i\nassert list(loader) == [10, 9, 8, 7]")


def test_a_hook_s_global_is_kept(kernel):
    kernel.run("""
        from fastai_mpfix.jobs.state import start_hooks as state
        MODEL = None
        @on_worker_start
        def prepare():
            global MODEL
            MODEL = "loaded"
        loader = TorchLoader(range(2), None, num_workers=2, collate_fn=lambda i: MODEL)
        try: assert list(loader) == list(loader) == ["loaded"] * 2 and MODEL is None
        finally: state.hooks.clear()
    """)


def test_a_method_that_fastai_adds_to_pillow(kernel):
    kernel.run("""
        options = dict(num_workers=1, multiprocessing_context="spawn")  # A fork server has fastai already.
        loader = TorchLoader(range(2), None, collate_fn=lambda i: "fastai" in sys.modules, **options)
        assert list(loader) == [False, False], "a plain job needs no fastai"
        loader = TorchLoader(range(2), None, collate_fn=lambda i: Image.new("L", (3, 2)).n_px, **options)
        assert list(loader) == [6, 6]
    """)


def test_picklable_takes_globals_and_source(kernel):
    kernel.run("""
        OFFSET = 3
        def shifted(x): return x + OFFSET
        data = pickle.dumps(picklable(lambda x: shifted(x) * OFFSET))
        del shifted, OFFSET
        assert pickle.loads(data)(1) == 12 and b"x + OFFSET" in data
    """)


def test_the_standard_pickler_check_finds_notebook_names(kernel):
    kernel.run("""
        def label(x): return x
        steps = {"y": label}
        problem, = check_pickle(steps, "pickle").problems
        assert problem.path == "steps['y']" and "picklable" in problem.fix, problem
        steps["y"] = picklable(label)
        assert check_pickle(steps, "pickle").ok
    """)


def test_fastcore_s_pools(kernel):
    kernel.run("""
        from dataclasses import dataclass
        @dataclass
        class Square: area: int
        class TooLarge(Exception):
            def __init__(self, side, limit): super().__init__(f"{side} > {limit}")
        LIMIT = 2
        def square(side):
            if side > LIMIT: raise TooLarge(side, LIMIT)
            return Square(side * side)
        *squares, error = parallel(square, range(4), n_workers=2, method="spawn", return_exceptions=True)
        assert squares == [Square(0), Square(1), Square(4)] and type(error) is TooLarge
        test_fail(lambda: parallel(square, [3], n_workers=1, method="spawn"), contains="3 > 2")
    """)


def test_tokenizing_with_the_user_s_tokenizer(kernel):
    kernel.run("""
        from fastai.text.data import TextBlock
        class Splitter:
            def __call__(self, texts): return (text.split() for text in texts)
        frame = pd.DataFrame({"text": ["cold rain today", "warm soup"] * 8, "label": ["a", "b"] * 8})
        words = TextBlock.from_df("text", tok=Splitter(), rules=[lambda text: text + " end"], n_workers=2, min_freq=1)
        block = DataBlock((words, CategoryBlock), get_x=ColReader("text"), get_y=ColReader("label"))
        dls = block.dataloaders(frame, bs=4, num_workers=2)
        assert {"soup", "end"} <= set(dls.vocab[0]) and sum(len(y) for _, y in dls.valid) == 3
    """)


@posix_only
@pytest.mark.timeout(120)
def test_the_next_loop_works_after_an_interrupt(kernel):
    kernel.run("""
        def stuck(i):
            Path("stuck").touch()
            time.sleep(600)
    """)
    kernel.client.execute("list(TorchLoader(range(4), None, num_workers=2, collate_fn=stuck))", stop_on_error=False)
    while not (kernel.folder / "stuck").exists():
        time.sleep(0.1)
    kernel.manager.interrupt_kernel()
    assert kernel.client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    kernel.run("assert list(TorchLoader(range(4), None, num_workers=2)) == [0, 1, 2, 3]")


def test_autoreload_and_then_reset(tmp_path):
    (tmp_path / "levels.py").write_text("def level(i): return 1")
    kernel = Kernel(tmp_path)
    loop = 'list(torch.utils.data.DataLoader([0], None, num_workers=1, multiprocessing_context="spawn", collate_fn={}))'
    try:
        kernel.run("%load_ext autoreload\n%autoreload 2\nimport torch, fastai_mpfix\nfrom levels import level")
        assert kernel.run(f"print({loop.format('level')})").strip() == "[1]"
        (tmp_path / "levels.py").write_text("def level(i): return 22")
        os.utime(tmp_path / "levels.py", (time.time() + 2,) * 2)
        assert kernel.run(f"print({loop.format('level')})").strip() == "[22]"
        kernel.run("fastai_mpfix.stop_workers()\n%reset -f")
        assert kernel.run(f"import torch\nprint({loop.format('lambda i: 3')})").strip() == "[3]"
    finally:
        kernel.close()


def test_workers_that_will_be_kept_start_as_the_loader_is_built(kernel):
    kernel.run("""
        from fastai_mpfix.workers.pool import pool
        def started():
            pool._wait_for_starter()
            return {worker.pid for worker in pool.idle}  # An earlier test may have left a loop open.
        def build(**count):
            block = DataBlock(get_x=lambda i: tensor([float(os.getpid())]), get_y=lambda i: tensor([1.0]))
            return block.dataloaders(range(20), bs=2, device="cpu", **count)
        stop_workers()
        unkept = build(num_workers=2), build(num_workers=0, persistent_workers=True), TorchLoader(range(4))
        assert not started()
        dls = build(num_workers=2, persistent_workers=True)
        early = started()
        assert len(early) == 2
    """)
    kernel.run("""
        assert {int(x[0]) for x, _ in dls.train} == early == started()
        Learner(dls, nn.Linear(1, 1), MSELossFlat()).export("early.pkl")
        stop_workers()
        served = load_learner("early.pkl")
        served.predict(3), served.dls.test_dl(range(8))
        assert not started()
    """)


def test_a_profile_shows_a_bar_and_tables(kernel):
    shown = []
    kernel.client.execute_interactive(
        "profile_loader(TorchLoader(range(64), 8))",
        timeout=240,
        output_hook=lambda message: shown.append(message["content"].get("data", {}).get("text/html", "")),
    )
    assert any("<progress" in each for each in shown) and any("Items a second" in each for each in shown)


def test_each_global_handle_is_named_with_its_function_and_its_fix_works(kernel):
    kernel.run("""
        import sqlite3
        path = ":memory:"
        catalogue, ledger = sqlite3.connect(path), sqlite3.connect(path)
        def parity(i): return catalogue.execute("select ? % 2", [i]).fetchone()[0]
        def double(i): return ledger.execute("select ? * 2", [i]).fetchone()[0]
        shop = DataBlock(get_x=double, get_y=parity).dataloaders(range(16), bs=4, num_workers=1)
        problems = shop.check_pickle().problems
        assert sorted(eval(each.path) is ledger for each in problems) == [False, True], problems
        assert {each.title for each in problems} == {"`catalogue`, used by `parity`", "`ledger`, used by `double`"}
        assert "\\n  `ledger`, used by `double`\\n    at shop." in str(shop.check_pickle())
        assert "self." not in str(problems)
    """)
    kernel.run("""
        from concurrent.futures import ThreadPoolExecutor
        catalogue, ledger = per_worker(sqlite3.connect, path), per_worker(sqlite3.connect, path)
        helpers = ThreadPoolExecutor(1)
        def through_helpers(i): return helpers.submit(abs, i).result()
        signs = TorchLoader([-1], None, num_workers=1, collate_fn=through_helpers)
        (problem,) = check_pickle(signs).problems
        exec(problem.fix.partition(": ")[2])
        assert list(signs) == [1] and shop.check_pickle().ok
    """)


def test_an_error_in_a_spawned_worker_offers_a_hook_that_works(kernel):
    kernel.run("""
        import mimetypes
        def add_scans(): mimetypes.add_type("image/x-scan", ".scan")
        add_scans()
        scans = TorchLoader(["a.scan"], None, num_workers=1, collate_fn=lambda name: mimetypes.guess_type(name)[0][:5])
        try: list(scans)
        except TypeError as error: assert "@on_worker_start" in error.__notes__[0] and "(scans)" in error.__notes__[0]
        else: assert False
        assert replay_failure() == "image"
        on_worker_start(add_scans)
        assert list(scans) == ["image"]
        sys.modules["fastai_mpfix.jobs.state.start_hooks"].hooks.clear()
    """)


def test_items_of_a_notebook_s_class(kernel):
    kernel.run("""
        from dataclasses import dataclass
        @dataclass
        class Shot:
            seconds: int
        shots = shared_list(map(Shot, range(4)))
        assert list(TorchLoader(shots, None, num_workers=2, collate_fn=noop)) == list(map(Shot, range(4)))
    """)


def test_errors_warnings_and_breakpoints_in_workers(kernel):
    printed = kernel.run("""
        import traceback
        def rate(i):
            warnings.warn("a low rate")
            return 10 / (i - 2)
        loader = TorchLoader(range(4), None, num_workers=1, collate_fn=rate)
        try: list(loader)
        except ZeroDivisionError: print(traceback.format_exc())
    """)
    assert "while loading item 2" in printed and "return 10 / (i - 2)" in printed and "Cell In[" in printed
    assert printed.count("UserWarning: a low rate") == 1 and 'warnings.warn("a low rate")' in printed
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        kernel.run("replay_failure()")
    kernel.run("assert list(traceback.walk_tb(sys.last_traceback))[-1][0].f_locals == {'i': 2}")
    kernel.run(f"""
        def stops(i): breakpoint()
        hook, stopped = sys.breakpointhook, []
        sys.breakpointhook = sys.__breakpointhook__  # A debugger's hook is left alone, and the kernel has debugpy's.
        for method in {METHODS}:
            loader = TorchLoader([0], None, num_workers=1, collate_fn=stops, multiprocessing_context=method)
            test_fail(lambda: list(loader), contains="with no_workers():")
        sys.breakpointhook = lambda: stopped.append(os.getpid())
        with no_workers(): list(loader)
        sys.breakpointhook = hook
        assert stopped == [os.getpid()]
    """)


def test_a_notebook_s_set_up_runs_once_and_its_deleted_names_go(kernel):
    kernel.run("""
        import mimetypes
        is_ready, EXTRA = False, 1
        class Scans:
            size = 2
            def __len__(self): return 1
            def __getitem__(self, i):
                global is_ready
                if not is_ready:
                    mimetypes.add_type("image/scan", f".scan{len(mimetypes.types_map)}")
                    is_ready = True
                try: extra = EXTRA
                except NameError: extra = 0
                types = sum(name.startswith(".scan") for name in mimetypes.types_map)
                return tensor([types, extra, hasattr(self, "size")])
        scans = DataLoader(Scans(), num_workers=1, persistent_workers=True)
        assert [each.tolist() for each in scans] == [[1, 1, 1]]
        del EXTRA, Scans.size
        assert [each.tolist() for each in scans] == [[1, 0, 0]]
    """)


def test_print_reaches_a_notebook_on_windows(kernel):
    printed = kernel.run("""
        from fastai_mpfix.workers import output
        output.sys = type("OnWindows", (), {"platform": "win32", "__getattr__": lambda _, name: getattr(sys, name)})()
        def item(i): print("item", i, type(sys.stdout).__name__)
        try: list(TorchLoader([7], None, num_workers=1, collate_fn=item))
        finally: output.sys = sys
    """)
    assert printed.count("item 7 _PrintedStream") == 1


def test_a_patch_gets_a_warning_on_export(kernel, digits):
    """Keep this last: once a cell has patched fastai, every worker imports it."""
    kernel.run(f"""
        stock = RegexLabeller.__call__
        @patch
        def __call__(self: RegexLabeller, o): return "same"
        try:
            files = get_image_files({str(digits)!r})[:8]
            learn = Learner(ImageDataLoaders.from_name_re(".", files, r"(.)", bs=2, num_workers=0), nn.Linear(1, 1))
            with warnings.catch_warnings(record=True) as caught: learn.export()
        finally:
            RegexLabeller.__call__ = stock
        assert "RegexLabeller.__call__" in str(caught[0].message)
    """)
