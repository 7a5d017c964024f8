import ast
from pathlib import Path

import pytest

import fastai_mpfix

NOTEBOOKS = sorted((Path(__file__).parent.parent / "nbs").glob("[0-9]*.ipynb"))
ROOMS = [notebook.stem.partition("_")[2] for notebook in NOTEBOOKS]


@pytest.mark.skipif(not ROOMS, reason="needs the notebooks")
def test_imports_run_one_way():
    for number, room in enumerate(ROOMS):
        tree = ast.parse(Path(fastai_mpfix.__file__).with_name(f"{room}.py").read_text(encoding="utf-8"))
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        used = {node.module for node in imports if node.level and node.module}
        used |= {name.name for node in imports if node.module in (None, "fastai_mpfix") for name in node.names}
        assert used <= set(ROOMS[:number]), room
