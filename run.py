"""Set up an environment in .venv, if there is none, and run the demonstration, the tests or the docs build in it."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
DEVELOPMENT = [".[dev]", "fastcore==2.3.24"]  # With the newest fastcore, nbdev cannot run notebooks or build docs.
TASKS = {  # What each installs, and what it runs.
    "demo": (["."], ["python", "-m", "fastai_mpfix"]),
    "test": (DEVELOPMENT, ["python", "-m", "pytest", "--numprocesses=2", "--dist=loadfile"]),
    "docs": (DEVELOPMENT, ["nbdev-docs", "--n-workers", "0"]),
}


def run(program: str, *arguments: str) -> None:
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])
    status = subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT, env={**os.environ, "PATH": path})
    if status:
        sys.exit(status)


def install(requirements: list[str]) -> None:
    "Install this checkout, unless that was done with the same settings."
    digest = hashlib.sha256(" ".join(requirements).encode() + (ROOT / "settings.ini").read_bytes()).hexdigest()
    if (receipt := ENVIRONMENT / f"installed-{digest[:12]}").exists():
        return
    if not shutil.which("pip", path=PROGRAMS):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing into {ENVIRONMENT}. PyTorch is large, so this takes some minutes.", flush=True)
    run("python", "-m", "pip", "install", "--quiet", "--editable", *requirements)
    receipt.touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on, as in: test -m gpu")
    options = parser.parse_args()
    if options.task == "docs" and not shutil.which("quarto"):  # nbdev would download it with sudo.
        parser.error("the docs need Quarto on PATH: install `quarto` from conda-forge, and activate that environment")
    requirements, command = TASKS[options.task]
    install(requirements)
    run(*command, *options.arguments)
