"""Exports of earlier fastai releases open, and predict what they did. What cannot open says why."""

import gzip
import io
import pickle
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from fastai.basics import CategoryBlock, DataBlock, Learner, TransformBlock, load_learner, tensor

from fastai_mpfix import PickleCheckError

from support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
FORMATS = Path(__file__).with_name("formats")
DEFINITIONS = (FORMATS / "old_exports.py").read_text(encoding="utf-8")
RELEASES = ["2.0.13", "2.2.7", "2.5.3", "2.7.12", "2.8.4"]
OPEN_ALL = """
import fastai_mpfix, multiprocessing, warnings
if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path.cwd()
    files, modules = pictures(folder), set(sys.modules)
    for path in sorted(folder.glob("2*/*.pkl")):
        stored = path.read_bytes()
        learn = load_learner(path)
        check(path, learn, folder, workers=int(path.stem in ("augmented", "tabular", "text")))
        learn.export(path.with_suffix(".new"))
        if path.stem != "text_lm":
            labelled = table() if path.stem.startswith(("tab", "collab", "text")) else files
            dl = learn.dls.test_dl(labelled, with_labels=True, num_workers=0)
            if not path.stem.startswith(("regression", "text")):  # fastai 2.8.12 cannot show these for any Learner.
                learn.show_results(dl=dl, max_n=2)
            plt.close("all")
            for part in getattr(dl.dataset, "tls", []):
                part.tfms.split_idx = 0  # So that the augmentations run.
            weights = next(each for each in learn.model.parameters() if each.requires_grad)
            before = weights.clone()
            learn.dls.loaders = [dl, dl]
            with learn.no_bar(), learn.no_logging():
                learn.fit_one_cycle(1)
            assert not torch.equal(before, weights), path
        assert path.read_bytes() == stored
        print("opened", path.parent.name, path.stem)
    assert all(sys.modules[name].__spec__ for name in set(sys.modules) - modules if name.startswith(("fast", "plum")))
"""
OPEN_IN_STOCK = """
sys.modules["fastai_mpfix"] = None
for path in sorted(Path.cwd().glob("2*/*.new")):
    check(path, load_learner(path), Path.cwd())
    print("opened", path.parent.name, path.stem)
"""


def unpack(release, folder):
    with tarfile.open(FORMATS / "old" / f"{release}.tar.xz") as archive:
        archive.extractall(folder / release, filter="data")
    return folder / release


def opened(said):
    return sorted(line[line.index("opened") :] for line in said.splitlines() if "opened" in line)


@pytest.mark.timeout(500)
def test_every_application_predicts_shows_trains_and_is_upgraded(tmp_path):
    expected = sorted(
        f"opened {each} {path.stem}" for each in RELEASES for path in unpack(each, tmp_path).glob("*.pkl")
    )
    assert len(expected) >= 11 * 5
    assert opened(run_script(tmp_path, DEFINITIONS + OPEN_ALL)) == expected
    assert opened(run_script(tmp_path, DEFINITIONS + OPEN_IN_STOCK)) == expected


def test_all_missing_functions_are_named_at_once(tmp_path):
    with pytest.raises(AttributeError, match="before you call load_learner") as caught:
        load_learner(unpack("2.0.13", tmp_path) / "augmented.pkl")
    assert all(f"`{name}`" in str(caught.value) for name in ("shade", "Lift", "halve"))


def test_a_tokenizer_of_spacy_2_is_warned_of_and_a_stream_opens(tmp_path):
    with pytest.warns(UserWarning, match="SpacyTokenizer.*spaCy 2"):
        learn = load_learner(io.BytesIO((unpack("2.0.13", tmp_path) / "text_spacy.pkl").read_bytes()))
    assert list(learn.dls.tokenizer("don't go!")) == ["xxbos", "do", "n't", "go", "!"]


@pytest.mark.filterwarnings("ignore:.*spaCy 2")
def test_a_function_with_no_module_still_pickles_after_an_old_export_is_opened(tmp_path, helper):
    load_learner(unpack("2.0.13", tmp_path) / "text_spacy.pkl")
    module = helper("def blur(): pass")
    module.blur.__module__ = None  # As with OpenCV's functions, pickle must ask every module for this name.
    assert pickle.loads(pickle.dumps(module.blur)) is module.blur


def test_stock_bytecode_of_another_python_takes_the_program_s_definitions(tmp_path):
    unpack("2.8.4", tmp_path)
    code = """
import fastai_mpfix
fastai_mpfix.pickling.portable._Bytecode.looks_native = lambda _: False
pictures(Path.cwd())
for path in sorted(Path("2.8.4").glob("*.pkl"), reverse=True):
    check(path, load_learner(path), Path.cwd())
del halve, Lift
try: load_learner(path)
except pickle.UnpicklingError as error: print(error)
"""
    said = run_script(tmp_path, DEFINITIONS + code)
    assert "halve" in said and "Lift.encodes" in said and "shade" not in said and "Define each again" in said


@pytest.mark.filterwarnings("ignore:source code of class")
def test_a_fastai_1_export_says_that_it_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ImportError, match="is an export of fastai 1,"):
        load_learner(unpack("1.0.61", tmp_path) / "export.pkl")
    assert [path.name for path in tmp_path.iterdir()] == ["1.0.61"]


def archive_of_files():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("export.pkl", b"")
    return file.getvalue()


@pytest.mark.parametrize(
    "content, kind",
    [
        (b"\n<!DOCTYPE html><html></html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
        (gzip.compress(b"model", mtime=0), "gzip archive"),
        (archive_of_files(), "zip archive"),
        (pickle.dumps([1]), "plain pickle"),
        (b"class,score\ncat,1\n", "other kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_export_says_what_it_is(tmp_path, content, kind):
    (tmp_path / "model.pkl").write_bytes(content)
    with pytest.raises(pickle.UnpicklingError, match=f"model.pkl is not an export, but .*{kind}"):
        load_learner(tmp_path / "model.pkl")
    with pytest.raises(FileNotFoundError):
        load_learner(tmp_path / "absent.pkl")


def test_what_a_failed_stock_export_leaves_is_called_truncated(tmp_path):
    with pytest.raises(TypeError):
        torch.save(threading.Lock(), tmp_path / "export.pkl")
    with pytest.raises(pickle.UnpicklingError, match="truncated"):
        load_learner(tmp_path / "export.pkl")


def export_that_needs(module):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data.pkl", f"c{module}\nBlock\n)R.")
    file.seek(0)
    return file


@pytest.mark.parametrize(
    "module, advice, not_advice",
    [
        ("absent_library.layers", "the module 'absent_library'.*Install it", "layers'"),
        ("torchvision.absent", "torchvision.absent.Block, which torchvision .* lacks", "Install it"),
    ],
)
def test_only_a_library_that_is_absent_is_to_be_installed(module, advice, not_advice):
    with pytest.raises(ModuleNotFoundError, match=advice) as caught:
        load_learner(export_that_needs(module))
    assert not_advice not in str(caught.value)


def test_a_module_that_fails_to_import_is_named_with_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken_layers.py").write_text("raise ImportError('DLL load failed')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="'broken_layers', which is there but fails to import .*DLL load failed"):
        load_learner(export_that_needs("broken_layers"))


@pytest.fixture
def learn(tmp_path):
    block = DataBlock((TransformBlock, CategoryBlock), get_x=lambda i: tensor([i / 9]), get_y=lambda i: i % 2)
    model = torch.nn.Sequential(torch.nn.Linear(1, 2))
    return Learner(block.dataloaders(range(20), bs=4, num_workers=0), model, path=tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="torch.compile lags behind new Pythons")
def test_a_compiled_model_is_stored_plain(learn, tmp_path):
    expected = learn.predict(3)[2]
    learn.model = compiled = torch.compile(learn.model, backend="eager")
    learn.export()
    loaded = load_learner(tmp_path / "export.pkl")
    assert b"_dynamo" not in (tmp_path / "export.pkl").read_bytes() and learn.model is compiled
    assert type(loaded.model) is torch.nn.Sequential and torch.equal(loaded.predict(3)[2], expected)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_the_fix_for_a_tracker_s_hook_gives_a_file_that_predicts(learn, tmp_path, register):
    log = threading.Lock()
    getattr(learn.model[0], register)(lambda *_: log.locked() or None)
    with pytest.raises(PickleCheckError) as caught:
        learn.export()
    (problem,) = caught.value.report.problems
    exec(problem.fix.partition(": ")[2], {"learn": learn})
    learn.export()
    assert torch.equal(load_learner(tmp_path / "export.pkl").predict(3)[2], learn.predict(3)[2])
