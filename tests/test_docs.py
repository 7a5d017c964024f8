"""Every example in the notebooks runs."""

import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import fastai_mpfix

NOTEBOOKS = Path(__file__).parent.parent / "nbs"
pytest.importorskip("nbdev")


def test_the_examples_beside_the_source():
    pytest.importorskip("nbdev.test", exc_type=ImportError)  # It lags behind the newest fastcore.
    command = [Path(sys.executable).with_name("nbdev-test"), "--n-workers", "0", "source"]
    done = subprocess.run(command, cwd=NOTEBOOKS, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "Success" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("page", ["index", "tutorial", "reference", "troubleshooting", "how_it_works"])
def test_a_page_of_the_manual_in_a_real_kernel(page, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / f"{page}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


def test_each_public_name_is_in_the_reference():
    text = (NOTEBOOKS / "reference.ipynb").read_text(encoding="utf-8")
    assert [name for name in fastai_mpfix.__all__ if f"show_doc({name})" not in text] == []
