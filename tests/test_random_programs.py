"""Random programs give with the package what they give with stock workers, and with none."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import METHODS


@pytest.mark.timeout(3000)
def test_random_programs(tmp_path, request):
    count = request.config.getoption("--programs")

    def run(side):
        command = [sys.executable, Path(__file__).with_name("random_programs.py"), side, str(count)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200 + 5 * count)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    (ours, printed), (serial, _) = run("ours"), run("serial")
    assert len(ours) == count and not printed
    for got, expected in zip(ours, serial):
        # Workers draw other numbers, and a persistent one draws on for batches that were asked for and never taken.
        if got["plan"]["item"] != "random":
            assert got == expected
    for got, expected in zip(ours, run("stock")[0] if "fork" in METHODS else ()):
        plan = got["plan"]
        if expected is not None and not (plan["item"] == "random" and plan["persistent"]):
            assert got == expected
