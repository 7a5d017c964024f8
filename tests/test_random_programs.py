"""Random programs give with the package what they give with stock workers, and with none."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import random_effects

from support import METHODS

pytestmark = pytest.mark.timeout(6000)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """What each side observes. Without fork, stock's workers would take too long, and cannot run half the programs."""
    count, folder = request.config.getoption("--programs"), tmp_path_factory.mktemp("programs")

    def run(side):
        command = [sys.executable, "-Wignore::FutureWarning", Path(__file__).with_name("random_programs.py")]
        done = subprocess.run([*command, side, str(count)], cwd=folder, capture_output=True, timeout=200 + 10 * count)
        assert done.returncode == 0 and not (side == "ours" and done.stderr), done.stderr.decode()
        return json.loads(done.stdout)

    runs = {side: run(side) for side in ["ours", "serial", *["stock"] * ("fork" in METHODS)]}
    assert len(runs["ours"]["programs"]) == len(runs["ours"]["projects"]) == len(runs["ours"]["effects"]) == count
    return runs


def test_datasets_and_batches(runs):
    ours = runs["ours"]["programs"]
    for got, expected in zip(ours, runs["serial"]["programs"]):
        # Workers draw other numbers, and a persistent one draws on for batches that were asked for and never taken.
        if got["plan"]["item"] != "random":
            assert got == expected
    for got, expected in zip(ours, runs["stock"]["programs"] if "stock" in runs else ()):
        plan = got["plan"]
        if expected is not None and not (plan["item"] == "random" and plan["persistent"]):
            assert got == expected


def faults_of(ours, serial, stock):
    """The oracle. Wherever stock workers and no workers agree, the package gives the same, and is as quiet."""
    expected = {field: values for field, values in serial["seen"].items() if values == stock["seen"][field]}
    expected["setting"] = serial["seen"]["setting"]  # A change reaches our workers, and not stock's spawned ones.
    expected["row"] = stock["seen"]["row"]  # An edit is lost in workers, which run where stock's do.
    expected["draw"] = stock["seen"]["draw"]
    faults = [field for field in expected if ours["seen"][field] != expected[field]]
    return faults + ours["warned"]


def test_the_user_s_modules(runs):
    if "stock" not in runs:
        pytest.skip("stock's workers are too slow to start here")
    sides = zip(*(runs[side]["projects"] for side in ("ours", "serial", "stock")))
    faults = [f"{faults} in {ours['plan']}" for ours, *others in sides if (faults := faults_of(ours, *others))]
    assert not faults, "\n".join(faults)


def test_what_items_leave_behind(runs):
    if "stock" not in runs:
        pytest.skip("stock's workers are too slow to start here")
    sides = list(zip(*(runs[side]["effects"] for side in ("ours", "serial", "stock"))))
    assert [serial for _, serial, _ in sides if "error" in serial["seen"]] == []
    faults = [
        f"{ours}, for {[each['seen'] for each in others]}"
        for ours, *others in sides
        if not random_effects.is_right(ours, *others)
    ]
    assert not faults, "\n".join(faults)
