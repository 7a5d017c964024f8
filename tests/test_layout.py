"""The layers import one way, the notebooks mirror them, and the wheel holds them."""

import ast
import graphlib
import importlib
import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "fastai_mpfix"
LAYERS = (
    "core report shadows tensors lazy culprits pickling closures parent_state transport workers loaders exports checks "
    "callback patches demo"
).split()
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
    return LAYERS.index(module.split(".")[1])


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
    assert {module.split(".")[1] for module in MODULES} == set(LAYERS)
    graph = {module: imports_in(path.read_text(encoding="utf-8"), module) for module, path in MODULES.items()}
    assert [(module, used) for module in graph for used in graph[module] if layer_of(used) > layer_of(module)] == []
    graphlib.TopologicalSorter(graph).prepare()  # Raises for a cycle within a layer.


def test_the_notebooks_mirror_the_package():
    source = ROOT / "nbs" / "source"
    modules = {path.relative_to(PACKAGE).with_suffix(".ipynb") for path in MODULES.values()}
    overviews = {Path(layer, "index.ipynb") for layer in LAYERS if (PACKAGE / layer).is_dir()}
    assert {path.relative_to(source) for path in source.rglob("[a-z]*.ipynb") if "checkpoint" not in path.name} == (
        modules | overviews
    )
    assert len(LAYERS) + len(list(PACKAGE.glob("_*.py"))) <= 20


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
