"""The layers import one way, the notebooks mirror them, and the wheel holds them."""

import ast
import graphlib
import importlib
import importlib.util
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "fastai_mpfix"
# Each of these may import only from itself and those before it.
LAYERS = """
    core.memory core report shadows tensors lazy culprits pickling closures jobs.state jobs batches
    workers.watching workers loaders.items loaders.views loaders.debugging loaders.loop loaders.count
    loaders exports checks checks.scan checks.profiler callback patches demo
""".split()
FOLDERS = [path.parent for path in PACKAGE.rglob("__init__.py") if path.parent != PACKAGE]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if not path.name.startswith("_")
}


def imports_in(text, module):
    """The modules of the package that `text` imports, in any form, or names in a string."""
    names = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
        elif isinstance(node, ast.Constant):
            names.add(node.value)
    return (names & MODULES.keys()) - {module}


def layer_of(module):
    name = module.partition(".")[2]
    return LAYERS.index(name.rpartition(".")[0] or name)


@pytest.mark.parametrize(
    "line",
    [
        "import fastai_mpfix.patches",
        "from fastai_mpfix import patches",
        "from fastai_mpfix.patches import PATCHES",
        "def later():\n    from ..patches import PATCHES",
        "from .. import patches",
        "sys.modules['fastai_mpfix.patches']",
    ],
)
def test_each_form_of_import_is_seen(line):
    assert imports_in(line, "fastai_mpfix.core.origins") == {"fastai_mpfix.patches"}


def test_imports_run_one_way():
    assert set(map(layer_of, MODULES)) == set(range(len(LAYERS)))
    graph = {module: imports_in(path.read_text(encoding="utf-8"), module) for module, path in MODULES.items()}
    assert [(module, used) for module in graph for used in graph[module] if layer_of(used) > layer_of(module)] == []
    graphlib.TopologicalSorter(graph).prepare()  # Raises for a cycle within a layer.


def test_the_notebooks_mirror_the_package():
    source = ROOT / "nbs" / "source"
    modules = {path.relative_to(PACKAGE).with_suffix(".ipynb") for path in MODULES.values()}
    overviews = {folder.relative_to(PACKAGE) / "index.ipynb" for folder in FOLDERS}
    assert {path.relative_to(source) for path in source.rglob("[a-z]*.ipynb") if "checkpoint" not in path.name} == (
        modules | overviews
    )


def test_no_folder_is_crowded():
    assert len([path for path in PACKAGE.iterdir() if path.name != "__pycache__"]) <= 20
    assert [folder for folder in FOLDERS if len(list(folder.glob("*.py"))) > 17] == []


def test_each_module_and_folder_explains_itself():
    def docstring(path):
        return ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""

    assert [folder for folder in FOLDERS if "It may import" not in docstring(folder / "__init__.py")] == []
    assert [module for module, path in MODULES.items() if len(docstring(path).partition("\n\n")[2].split()) < 20] == []


def test_the_wheel_holds_every_module(tmp_path):
    pytest.importorskip("build")
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    for name in ("pyproject.toml", "setup.py", "settings.ini", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, timeout=120)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    assert packed == {path.relative_to(ROOT).as_posix() for path in PACKAGE.rglob("*.py")}


RELEASED = """
    tensors.rebuild_tensor tensors.set_state closures.Carried closures.load_carried closures.picklable lazy.PerWorker
    lazy.per_worker context.WorkerContext context.worker_context callback.PickleCheckCallback report.Problem
    report.PickleReport report.PickleCheckError report.Refused shadows._watch_attribute check.check_pickle
    pool.stop_workers state.on_worker_start patches.enable_mpfix patches.disable_mpfix export.export
""".split()


@pytest.mark.parametrize("address", RELEASED)
def test_a_name_that_a_released_pickle_can_hold_is_importable(address):
    module, name = address.split(".")
    assert getattr(importlib.import_module(f"fastai_mpfix.{module}"), name).__name__ == name


def test_a_profile_of_format_2_loads():
    profile = pickle.loads((ROOT / "tests" / "formats" / "profile-v2.pkl").read_bytes())
    assert profile.best_workers == 2 and "decode" in str(profile)
