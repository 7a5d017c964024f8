"""In a real kernel, under spawn."""

import os
import time

import pytest

from support import Kernel, posix_only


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
