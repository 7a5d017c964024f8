"""An export predicts what it did, or says why not."""

import functools
import importlib
import io
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, add_datepart, tabular_learner
from fastai.vision import all as fastai
from fastai.vision.all import Learner, Transform, load_learner

from fastai_mpfix import PickleCheckCallback, demo, disable_mpfix, enable_mpfix
from fastai_mpfix.exports import old_objects
from fastai_mpfix.exports.versions import read_record

from support import Items, posix_only, run_script

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore:load_learner")]


def installed(folder, *requirements):
    """The environment for a program that has these releases in place of the installed ones."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *requirements]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    if done.returncode:
        pytest.skip(f"pip cannot install {requirements}: {done.stderr[-200:]}")
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def test_random_transforms_choose_as_they_did_under_the_old_fastcore(tmp_path, request):
    pytest.importorskip("dill")
    script, count = Path(__file__).with_name("random_transforms.py"), 3 * request.config.getoption("--programs")

    def run(mode, environment=None):
        command = [sys.executable, script, mode, str(count)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=250)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    then = run("write", installed(tmp_path / "old", "fastcore==1.7.29"))["then"]
    assert len({label for hierarchy in then for transform in hierarchy for label in transform}) > count
    for way, now in run("read").items():
        assert [seed for seed in range(count) if now[seed] != then[seed]] == [], way


def test_a_rule_with_no_annotation_does_not_beat_a_narrower_one():
    class Scale(Transform):
        def encodes(self, x: int):
            return 10 * x

        def encodes(self, x):  # noqa: F811 (a second rule)
            return x

    assert (Scale()(3), Scale()("a")) == (30, "a")


def test_spawned_workers_run_with_plum_2_10(tmp_path):
    (tmp_path / "program.py").write_text(
        "import fastai_mpfix, plum, torch\n"
        "double = plum.Function(abs).dispatch(lambda x: 2 * x)\n"
        "options = dict(num_workers=1, multiprocessing_context='spawn', collate_fn=lambda x: double(x))\n"
        "print(plum.__version__, *torch.utils.data.DataLoader(range(3), None, **options))"
    )
    environment = installed(tmp_path / "new", "plum-dispatch==2.10.1")
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["2.10.1", "0", "2", "4"], done.stderr


def learner(path, model=None, workers=0, **options):
    blocks = fastai.TransformBlock, fastai.CategoryBlock
    block = fastai.DataBlock(blocks, get_x=lambda i: torch.tensor([i / 9]), get_y=lambda i: i % 2)
    dls = block.dataloaders(range(20), bs=4, num_workers=workers, device="cpu")
    return Learner(dls, model or torch.nn.Linear(1, 2), path=path, **options)


def again(learn, **options):
    learn.export()
    return load_learner(learn.path / "export.pkl", **options)


def stored_by_stock(learn):
    disable_mpfix()
    try:
        learn.export()
    finally:
        enable_mpfix()
    return learn.path / "export.pkl"


def pickle_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))


# Dates


def sales(unit, first_year=2020):
    days = pd.date_range(f"{first_year}-01-03", periods=48, freq="7D").strftime("%Y-%m-%d")
    return pd.DataFrame({"date": pd.to_datetime(days).as_unit(unit), "sales": np.arange(48, dtype="float32")})


def tabular(tmp_path, rows, procs=(Normalize,), categories=(), numbers=("Elapsed",)):
    dls = TabularDataLoaders.from_df(rows, tmp_path, list(procs), list(categories), list(numbers), "sales", bs=8)
    dls.num_workers = 0
    learn = tabular_learner(dls, layers=[])
    learn.fit(3)
    return learn


@pytest.mark.parametrize("then, now", [("ns", "us"), ("us", "ns"), ("ns", "s")])
@pytest.mark.parametrize("kind", ["normalised", "raw", "categories"])
def test_dates_in_another_unit_are_refused_and_the_fix_works(tmp_path, then, now, kind):
    options = {"raw": {"procs": []}, "categories": {"procs": [Categorify], "categories": ["Elapsed"], "numbers": []}}
    learn = tabular(tmp_path, add_datepart(sales(then), "date"), **options.get(kind, {}))

    def prediction(learn, rows):
        return learn.predict(add_datepart(rows.drop(columns="sales"), "date").iloc[5])[2]

    expected, loaded = prediction(learn, sales(then)), again(learn)
    with pytest.raises(ValueError, match="'Elapsed' is 1,000.*pandas") as caught:
        prediction(loaded, sales(now))
    variables = {"df": sales(now), "pd": pd}
    exec(str(caught.value).splitlines()[-1], variables)
    assert torch.equal(prediction(loaded, variables["df"]), expected)


def test_other_dates_and_durations_are_not_refused(tmp_path):
    loaded = again(tabular(tmp_path, add_datepart(sales("ns"), "date")))
    for year in (1905, 1969, 1970, 1971, 2100):
        assert loaded.dls.test_dl(add_datepart(sales("ns", year), "date")[:1]).n == 1
    for step, new in [(1e4, 30), (2e6, 5e6), (2e6, 1.6e6)]:
        durations = pd.DataFrame({"TimeElapsed": np.arange(48.0) * step, "sales": np.arange(48, dtype="float32")})
        assert again(tabular(tmp_path, durations, numbers=["TimeElapsed"])).dls.test_dl(durations[:1] + new).n == 1


def test_dates_of_pandas_3_are_refused_with_no_column_of_years(tmp_path):
    loaded = again(tabular(tmp_path, add_datepart(sales("ns"), "date")))
    with pytest.raises(ValueError, match="'Elapsed' is 1,000 times smaller"):
        loaded.dls.test_dl(add_datepart(sales("us"), "date")[["Elapsed"]])


# Old objects


def test_an_old_loader_and_mixed_precision_are_made_whole(tmp_path):
    learn, precision = learner(tmp_path), MixedPrecision()
    del precision.amp_mode
    vars(learn.dls.valid)["device"] = vars(learn.dls.valid).pop("_device")
    old_objects.migrate([learn.dls.valid, precision])
    assert learn.dls.valid.device == torch.device("cpu") and precision.amp_mode is AMPMode.FP16


def test_an_old_dice_loss_takes_one_score_for_the_batch_and_needs_no_package(tmp_path):
    learn = learner(tmp_path, loss_func=fastai.DiceLoss(smooth=1))
    del learn.default_cbs, learn.loss_func.reduction, learn.loss_func.square_in_union
    old_objects.migrate([learn, learn.loss_func])
    scores, target = torch.zeros(1, 2, 2, 2), torch.tensor([[[0, 1], [1, 1]]])
    assert again(learn).loss_func(scores, target) == pytest.approx(1 - (2 * 2 + 1) / (8 + 1))
    assert b"fastai_mpfix.exports.old_losses\n" not in pickle_of(tmp_path / "export.pkl")


def test_a_scaler_and_a_callback_that_are_gone_are_dropped(tmp_path, monkeypatch):
    def gone(module, name, value):
        value.__module__, value.__qualname__ = module, name
        monkeypatch.setattr(importlib.import_module(module), name, value, raising=False)
        return value

    learn = learner(tmp_path, cbs=gone("fastai.callback.data", "CudaCallback", type("Cuda", (fastai.Callback,), {}))())
    learn.scaler = torch.amp.GradScaler("cpu")
    learn.scaler.factory = gone("torch.cuda.amp.grad_scaler", "_refresh_per_optimizer_state", lambda: {})
    path = stored_by_stock(learn)
    monkeypatch.undo()
    loaded = load_learner(path)
    assert loaded.scaler is None and torch.equal(again(loaded).predict(3)[2], learn.predict(3)[2])
    assert b"Relic" not in pickle_of(path)


# Versions


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a release of a small library of models, and imports it."""
    site = tmp_path / "site-packages"
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(version, layers):
        shutil.rmtree(site, ignore_errors=True)
        for path, text in {
            f"zoo-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: zoo\nVersion: {version}\n",
            "zoo/__init__.py": "",
            "zoo/layers.py": f"import torch\n{layers}",
        }.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        sys.modules.pop("zoo", None), sys.modules.pop("zoo.layers", None)
        importlib.invalidate_caches()

    install("1.0", "class Net(torch.nn.Linear): pass")
    learner(tmp_path, importlib.import_module("zoo.layers").Net(1, 2)).export()
    yield install
    sys.modules.pop("zoo", None), sys.modules.pop("zoo.layers", None)


VERSIONS = r"[\s\S]*zoo: 1.0 then, 2.0 now\n.*pip install zoo==1.0$"


def test_a_failed_first_prediction_names_the_library_that_changed(tmp_path, install):
    install("2.0", "class Net(torch.nn.Linear):\n def forward(self, x): return self.norm(x)")
    loaded = load_learner(tmp_path / "export.pkl")
    for predict in (lambda: loaded.predict(3), lambda: loaded.get_preds(dl=loaded.dls.test_dl([3]))):
        with pytest.raises(AttributeError, match=VERSIONS) as caught:
            predict()
        assert "norm" in str(caught.value.__cause__) and str(caught.value).count("pip install") == 1


@pytest.mark.parametrize(
    "layers, said, cause",
    [("", "which zoo 2.0 lacks", AttributeError), ("1 / 0", "fails to import .ZeroDivisionError", ZeroDivisionError)],
)
def test_a_failed_load_names_it_too(tmp_path, install, layers, said, cause):
    install("2.0", layers)
    with pytest.raises((AttributeError, ImportError), match=said + VERSIONS) as caught:
        load_learner(tmp_path / "export.pkl")
    assert type(caught.value.__cause__.__cause__) is cause


@pytest.mark.filterwarnings("error:.*zoo")
def test_a_mere_difference_is_silent_and_a_later_error_is_left_alone(tmp_path, install):
    install("2.0", "class Net(torch.nn.Linear): pass")
    loaded = load_learner(tmp_path / "export.pkl")
    loaded.predict(3)
    with pytest.raises(AssertionError) as caught:
        loaded.predict("three")
    assert "zoo" not in str(caught.value) + str(getattr(caught.value, "__notes__", ""))


def test_info_prints_the_record_and_runs_nothing(tmp_path, install, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    learn = learner(tmp_path, importlib.import_module("zoo.layers").Net(1, 2))
    learn.trap = Trap()
    learn.export()
    assert demo.main(["--info", str(tmp_path / "export.pkl")]) == 0 and not (tmp_path / "ran").exists()
    lines = capsys.readouterr().out.splitlines()
    assert {"zoo 1.0", f"torch {torch.__version__.partition('+')[0]}"} < set(lines) and lines[1].startswith("Python 3.")
    assert demo.main(["--info", str(stored_by_stock(learn))]) == 0 and "no record" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        demo.main(["--info", __file__])
    assert "is not an export" in capsys.readouterr().err


def test_a_version_with_remarks_does_not_damage_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr("fasttransform.__version__", "2.9.9 (dt dec pq3)")
    learner(tmp_path).export()
    installed = importlib.metadata.version("fasttransform")
    assert ("fasttransform", "fasttransform", installed) in read_record(tmp_path / "export.pkl").libraries


def test_a_damaged_record_is_named_and_stops_no_prediction(tmp_path):
    path = stored_by_stock(learner(tmp_path))
    with zipfile.ZipFile(path, "a") as archive:
        content = {"python": "3.11", "libraries": [{"package": "a", "distribution": "a; b", "version": "1"}]}
        archive.writestr("export/versions.json", json.dumps(content))
    with pytest.raises(ValueError, match="is damaged"):
        read_record(path)
    assert len(load_learner(path).predict(3)[2]) == 2


# Leftovers


def test_no_copy_of_a_batch_is_stored(tmp_path):
    class Spy(fastai.Callback):
        def before_batch(self):
            self.last_input = self.xb

    def size(batch_size):
        def picture(i):
            return np.full((16, 16, 3), i, "uint8")

        blocks = fastai.ImageBlock, fastai.MaskBlock(["a", "b"])
        split = fastai.IndexSplitter(range(16))
        block = fastai.DataBlock(blocks, get_x=picture, get_y=lambda i: picture(i % 2)[..., 0], splitter=split)
        encoder = torch.nn.Sequential(*(fastai.ConvLayer(channels, 4, stride=2) for channels in (3, 4, 4)))
        dls = block.dataloaders(range(32), bs=batch_size, num_workers=0)
        mix_up = fastai.MixUp()
        learn = Learner(dls, fastai.DynamicUnet(encoder, 2, (16, 16)), path=tmp_path, cbs=[Spy(), mix_up])
        learn.remove_cb(mix_up).fit(1)
        learn.add_cb(mix_up).mix_up.yb1 = dls.one_batch()[1:]
        expected, loaded = learn.predict(3)[2], again(learn)
        assert all(hook.stored is not None for hook in learn.model.sfs) and learn.spy.last_input and mix_up.yb1
        assert loaded.spy.last_input is loaded.mix_up.yb1 is None
        assert all(hook.stored is None for hook in loaded.model.sfs) and torch.equal(loaded.predict(3)[2], expected)
        learn.validate(), learn.export()
        with zipfile.ZipFile(tmp_path / "export.pkl") as archive:
            return sum(each.file_size for each in archive.infolist() if "/data/" in each.filename)

    assert size(16) - size(2) < 200  # The recorder's losses differ in number.


def test_what_a_layer_reads_again_is_stored(tmp_path):
    class Caching(torch.nn.Linear):
        offset = None

        def forward(self, x):
            if self.offset is None:
                self.offset = x.mean().detach()
            return super().forward(x - self.offset)

    learn = learner(tmp_path, Caching(1, 2))
    learn.fit(1)
    assert torch.equal(again(learn).predict(3)[2], learn.predict(3)[2])


@pytest.mark.parametrize("writer", ["the package", "stock", "an older matplotlib"])
def test_a_callback_s_plot_is_left_out(tmp_path, writer, monkeypatch):
    plot = fastai.ShowGraphCallback()
    plot.graph_fig, plot.graph_ax = plt.subplots(2)
    plot.graph_ax[0].imshow(np.eye(3)), plot.graph_ax[1].plot([3, 2], label="train"), plot.graph_ax[1].legend()
    learn = learner(tmp_path, cbs=plot)
    if writer == "the package":
        learn.export()
        assert b"matplotlib" not in pickle_of(tmp_path / "export.pkl") and plot.graph_fig
    else:
        stored_by_stock(learn)
    plt.close("all")
    if writer == "an older matplotlib":
        monkeypatch.delattr("matplotlib.lines.Line2D")
    loaded = load_learner(tmp_path / "export.pkl")
    assert not plt.get_fignums() and "graph_fig" not in vars(loaded.show_graph)
    assert torch.equal(again(loaded).predict(3)[2], learn.remove_cb(plot).predict(3)[2])


def test_a_colour_map_that_a_transform_uses_is_kept(tmp_path):
    plot, learn = fastai.Callback(), learner(tmp_path)
    plot.figure = plt.figure()
    learn.add_cb(plot).dls.add_tfms([Transform(functools.partial(tinted, plt.get_cmap("viridis")))], "after_batch")
    assert torch.equal(load_learner(stored_by_stock(learn)).predict(3)[2], learn.predict(3)[2])
    plt.close("all")


def tinted(colours, x):
    return x + float(colours(0.5)[0]) if x.is_floating_point() else x


# Serving


def test_an_imported_app_gives_its_own_definitions(tmp_path, helper, monkeypatch):
    def halve(x):
        return x / 2

    halve.__module__, halve.__qualname__ = "__main__", "halve"
    monkeypatch.setattr(sys.modules["__main__"], "halve", halve, raising=False)
    torch.save(SimpleNamespace(dls=None, step=halve), tmp_path / "export.pkl")
    monkeypatch.delattr(sys.modules["__main__"], "halve")
    app = helper(f"""
        from fastai.learner import load_learner
        def halve(x): return x / 2
        learn = load_learner({str(tmp_path / "export.pkl")!r}, cpu=False)
    """)
    assert app.learn.step is app.halve


def count_of_predictions(path):
    torch.set_num_threads(1)  # The threads that torch started before the fork are gone.
    learn = load_learner(path)
    return len(learn.get_preds(dl=learn.dls.test_dl(range(8)))[0])


def test_a_daemonic_process_predicts(tmp_path, fork):
    learner(tmp_path, workers=2).export()
    with multiprocessing.Pool(1) as pool:
        assert pool.apply_async(count_of_predictions, [tmp_path / "export.pkl"]).get(100) == 8


def test_dill_writes_and_reads(tmp_path):
    dill, learn = pytest.importorskip("dill"), learner(tmp_path)
    for writer in ({}, {"pickle_module": dill}):
        learn.export(**writer)
        assert torch.equal(load_learner(tmp_path / "export.pkl", pickle_module=dill).predict(3)[2], learn.predict(3)[2])
        assert "fastai" in str(read_record(tmp_path / "export.pkl"))


def test_get_preds_runs_without_the_package_and_has_its_workers_with_it(tmp_path):
    class Scan(fastai.TensorImage):
        pass

    learn = learner(tmp_path, workers=2)
    learn.dls.add_tfms([Transform(lambda x: Scan(x) if x.is_floating_point() else x)], "after_item")
    assert again(learn).dls.valid.fake_l.num_workers == learn.dls.valid.fake_l.num_workers == 2
    code = """
        from fastai.learner import load_learner
        learn = load_learner("export.pkl")
        print(len(learn.get_preds(dl=learn.dls.test_dl(range(8)))[0]))
    """
    assert run_script(tmp_path, code).split()[-1] == "8"


# Plain datasets, and folders

PLAIN = {
    "torch's": lambda *sets: fastai.DataLoaders(*(torch.utils.data.DataLoader(each, 4) for each in sets)),
    "fastai's": lambda *sets: fastai.DataLoaders(*(fastai.DataLoader(each, 4) for each in sets)),
    "from_dsets": lambda *sets: fastai.DataLoaders.from_dsets(*sets, bs=4, num_workers=0),
}


@pytest.mark.filterwarnings("error:.*export")
@pytest.mark.parametrize("way", PLAIN)
def test_a_learner_on_a_plain_dataset_exports_without_its_items(tmp_path, way):
    rows = Items(lambda i: (torch.tensor([i / 8]),) * 2, secret="the user's data")
    dls = PLAIN[way](rows, rows)
    learn = Learner(dls, torch.nn.Linear(1, 1), fastai.MSELossFlat(), path=tmp_path, cbs=PickleCheckCallback(True))
    learn.fit(1)
    loaded, test_dl = again(learn), fastai.DataLoader(rows, 4)
    assert torch.equal(loaded.get_preds(dl=test_dl)[0], learn.get_preds(dl=test_dl)[0])
    assert b"the user's data" not in pickle_of(tmp_path / "export.pkl") and learn.dls.train.dataset is rows
    assert len(loaded.get_preds(dl=loaded.dls.test_dl(rows))[0]) == 8


def test_a_plain_dataset_s_own_decoding_is_not_lost_in_silence(tmp_path):
    rows = Items(lambda i: (torch.ones(1),) * 2, decode=lambda item, full=True: item)
    with pytest.warns(UserWarning, match="will not call its `decode`"):
        Learner(PLAIN["from_dsets"](rows, rows), torch.nn.Linear(1, 1), fastai.MSELossFlat(), path=tmp_path).export()


@posix_only
def test_a_folder_that_refuses_new_files(tmp_path, monkeypatch):
    def refusing(path, mode="r", *arguments, original=io.open, **options):
        if "x" in mode and Path(path).parent == tmp_path:
            raise PermissionError(13, "Access is denied", str(path))
        return original(path, mode, *arguments, **options)

    learn = learner(tmp_path)
    learn.export()
    torch.nn.init.constant_(learn.model.bias, 7)
    monkeypatch.setattr("builtins.open", refusing)
    assert again(learn).model.bias.tolist() == [7, 7] and os.listdir(tmp_path) == ["export.pkl"]
    with pytest.raises(PermissionError, match="another.pkl"):
        learn.export("another.pkl")


@pytest.mark.parametrize("folder", ["v3", "v4"])
def test_stored_lists_findings_and_profiles_open(folder):
    things = pickle.loads((Path(__file__).with_name("formats") / folder / "results.pkl").read_bytes())
    assert things["shared_list"] == [{"id": 0}, {"id": 1}, {"id": 2}]
    assert list(things["bad_items"].items) == [0] and "ZeroDivisionError" in str(things["bad_items"])
    assert things["profile"].best_workers == 0 and "num_workers=0" in str(things["profile"])
    assert "<table" in things["profile"]._repr_html_() and "<table" in things["bad_items"]._repr_html_()
