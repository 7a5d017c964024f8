import io
import os
import pickle
import sys
import textwrap
import threading
import zipfile
from pathlib import Path

import cloudpickle
import pytest
import torch
from fastai.vision.all import ImageDataLoaders, Learner, get_image_files, load_learner

import fastai_mpfix
from fastai_mpfix import PickleCheckCallback, PickleCheckError, disable_mpfix, enable_mpfix
from fastai_mpfix.pickling import portable

from support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
TRAIN = Path(__file__).with_name("formats") / "write.py"


@pytest.fixture
def learn(digits, tmp_path):
    files = get_image_files(digits).sorted()[::45]
    dls = ImageDataLoaders.from_path_func(tmp_path, files, lambda path: int(path.stem) % 2, bs=4, num_workers=0)
    return Learner(dls, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)), cbs=PickleCheckCallback())


def test_an_export_leaves_the_learner_and_a_failed_one_the_file(learn, tmp_path):
    learn.fit(1)
    before = dict(vars(learn))
    learn.export()
    good = (tmp_path / "export.pkl").read_bytes()
    learn.model[1].guard = threading.Lock()
    with pytest.raises(PickleCheckError) as caught:
        learn.export()
    assert [eval(each.path, {"learn": learn}) for each in caught.value.report.problems] == [learn.model[1].guard]
    assert learn.check_pickle("export").problems == caught.value.report.problems
    assert (tmp_path / "export.pkl").read_bytes() == good and os.listdir(tmp_path) == ["export.pkl"]
    assert vars(learn).keys() == before.keys() and all(vars(learn)[name] is before[name] for name in before)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """An export with lambdas, a notebook-style class and an added rule, made by another process."""
    folder = tmp_path_factory.mktemp("written")
    run_script(folder, TRAIN.read_text())
    return folder


PREDICT = """
    import json, pathlib, sys
    from fastai.vision.all import *
    {prelude}
    rules = len(ToTensor.encodes.methods)
    learn = load_learner({folder!r} + "/export.pkl")
    Image.new("L", (8, 8), 30).save("3.png")
    label, _, chances = learn.predict(pathlib.Path("3.png"))
    expected = json.load(open({folder!r} + "/expected.json"))
    assert label == expected["label"] and torch.allclose(chances, tensor(expected["chances"]), atol=1e-5), chances
    assert len(ToTensor.encodes.methods) == rules and isinstance(learn.path, type(pathlib.Path()))
    learn.export(pathlib.Path.cwd() / "again.pkl")
    assert torch.equal(load_learner("again.pkl").predict(pathlib.Path("3.png"))[2], chances)
    print("ok")
"""


def predicts(tmp_path, folder, **options):
    code = PREDICT.format(folder=str(folder), prelude="import fastai_mpfix")
    return run_script(tmp_path, code, **options).split()[-1] == "ok"


VERSIONS = sorted(TRAIN.parent.glob("v*"))
FROM_SOURCE_ALONE = (
    "from fastai_mpfix.pickling import portable; "
    "portable.python_version = lambda: str(time.perf_counter_ns()); portable._Bytecode.build = None"
)
# Each program gets a process of its own. Where those are forked, they share the import of fastai.
RUN_EACH = """
    import contextlib, multiprocessing, os, pathlib, runpy, sys, traceback
    import fastai.vision.all
    def run(folder):
        os.chdir(folder)
        with open("said", "w") as said, contextlib.redirect_stdout(said):
            try: runpy.run_path("program.py", run_name="__main__")
            except Exception: traceback.print_exc(file=said)
    if __name__ == "__main__":
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        for program in list(pathlib.Path().glob("*/program.py")):
            process = context.Process(target=run, args=(program.parent,))
            process.start()
            process.join()
            assert process.exitcode == 0, (program, process.exitcode)
"""


@pytest.fixture(scope="module")
def said(written, tmp_path_factory):
    """What `PREDICT` prints for each export, in a process that has loaded no other."""
    cases = {folder.name: (folder, "import fastai_mpfix") for folder in VERSIONS}
    cases["no_package"] = written, "sys.modules['fastai_mpfix'] = None"
    cases["source_alone"] = written, FROM_SOURCE_ALONE
    root = tmp_path_factory.mktemp("predictions")
    for name, (folder, prelude) in cases.items():
        (root / name).mkdir()
        code = textwrap.dedent(PREDICT.format(folder=str(folder), prelude=prelude))
        (root / name / "program.py").write_text(code, encoding="utf-8")
    run_script(root, RUN_EACH)
    return {name: (root / name / "said").read_text() for name in cases}


def test_it_loads_where_the_package_is_missing(said):
    assert said["no_package"].split()[-1] == "ok", said["no_package"]


def test_it_loads_from_source_alone(said):
    assert said["source_alone"].split()[-1] == "ok", said["source_alone"]


def test_it_travels_between_pythons(written, tmp_path, request):
    if not (other := request.config.getoption("--other-python")):
        pytest.skip("give --other-python an interpreter of another version")
    assert predicts(tmp_path, written, python=other)
    run_script(tmp_path, TRAIN.read_text(), python=other)
    assert predicts(tmp_path, tmp_path)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_files_of_every_format_version_open(folder, said):
    assert said[folder.name].split()[-1] == "ok", said[folder.name]
    partial, looped, leaf, reader = pickle.loads((folder / "objects.pkl").read_bytes())
    assert partial(2) == 6 and partial.keywords == {"factor": 3} and partial.__annotations__ == {"x": int}
    assert looped.me is looped and looped.tolist() == [1, 2] and leaf.requires_grad and reader[1] == 1


def rewritten(path, old, new):
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            assert old in data or not name.endswith("data.pkl")
            target.writestr(name, data.replace(old, new) if name.endswith("data.pkl") else data)
    path.write_bytes(copy.getvalue())
    return path


def test_a_stock_file_from_the_other_system_opens(learn, tmp_path):
    learn.remove_cb(PickleCheckCallback)
    learn.model_dir = Path("models", "best")
    disable_mpfix()
    try:
        learn.export()
    finally:
        enable_mpfix()
    ours, theirs = (b"WindowsPath", b"PosixPath")[:: 1 if os.name == "nt" else -1]
    rewritten(tmp_path / "export.pkl", b"\n" + ours, b"\n" + theirs)
    code = f"""
        from fastai.learner import load_learner
        import fastai_mpfix, pathlib
        learn = load_learner("export.pkl")
        print(learn.model_dir.name, learn.predict(pathlib.Path({str(learn.dls.items[0])!r}))[1].item())
    """
    assert run_script(tmp_path, code).split()[-2:] == ["best", str(learn.predict(learn.dls.items[0])[1].item())]


def test_a_missing_module_and_a_cut_file_say_so(learn, tmp_path):
    learn.export()
    whole = (tmp_path / "export.pkl").read_bytes()
    rewritten(tmp_path / "export.pkl", b"torch.nn.modules.flatten", b"my_layers")
    (tmp_path / "cut.pkl").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.pkl").touch()
    code = """
        from fastai_mpfix import *
        from fastai.learner import load_learner
        for name in ("export.pkl", "cut.pkl", "empty.pkl"):
            try: load_learner(name)
            except Exception as error: print(type(error).__name__, error)
    """
    missing, cut, empty = run_script(tmp_path, code).splitlines()
    assert missing.startswith("ModuleNotFoundError") and "'my_layers'" in missing
    assert "truncated" in cut and "truncated" in empty


def test_a_function_with_no_source_names_both_versions(learn, tmp_path, monkeypatch):
    learn.helper = eval("lambda: 1")
    learn.export()
    with pytest.warns(UserWarning, match="insecure pickle"):
        assert load_learner(io.BytesIO((tmp_path / "export.pkl").read_bytes())).helper() == 1
    monkeypatch.setattr(portable, "python_version", lambda: "3.99")
    with pytest.raises(pickle.UnpicklingError, match=f"Python 3.{sys.version_info[1]}.*Python 3.99"):
        load_learner(tmp_path / "export.pkl")


def test_unlabelled_bytecode_of_another_python_is_refused():
    function = lambda: 1  # noqa: E731
    data = cloudpickle.dumps(function)
    assert portable.PortableUnpickler(io.BytesIO(data)).load()() == 1
    if sys.version_info >= (3, 11):
        code = function.__code__.co_code
        with pytest.raises(pickle.UnpicklingError, match="another version"):
            portable.PortableUnpickler(io.BytesIO(data.replace(code, bytes([code[0] - 2]) + code[1:]))).load()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="bytecode has no caches")
def test_unlabelled_bytecode_that_opens_alike_but_has_other_caches_is_refused():
    function = lambda text: text.upper  # noqa: E731
    code, data = function.__code__.co_code, cloudpickle.dumps(function)
    steps = [code[i : i + 2] for i in range(0, len(code), 2)]
    last_slot = max(i for i, step in enumerate(steps) if step == b"\0\0")
    foreign = b"".join([*steps[:last_slot], *steps[last_slot + 1 :], steps[-1]])
    assert portable.PortableUnpickler(io.BytesIO(data)).load()("a")() == "A"
    with pytest.raises(pickle.UnpicklingError, match="another version"):
        portable.PortableUnpickler(io.BytesIO(data.replace(code, foreign))).load()


@pytest.mark.parametrize("path", sorted(TRAIN.parent.glob("names/*.pkl")), ids=lambda path: path.stem)
def test_the_names_in_every_format_version_resolve(path):
    things = pickle.loads(path.read_bytes())
    assert things["names"] == {name: getattr(fastai_mpfix, name) for name in things["names"]}
    assert [batch.tolist() for batch in things["loader"]] == [[0, 1], [2, 3]]
    assert things["callback"].strict and things["callback"].name == "pickle_check"
    assert "ds.reader" in str(things["error"]) and things["error"].report.problems[0].kind
