"""Writes a pickle that names each public object, to the path given. Each file in `names` is from one format version."""

import pickle
import sys
from pathlib import Path

from torch.utils.data import DataLoader

import fastai_mpfix
from fastai_mpfix.report import Problem

report = fastai_mpfix.PickleReport([Problem("ds.reader", "it holds a pointer", "use per_worker")])
things = {
    "names": {name: getattr(fastai_mpfix, name) for name in fastai_mpfix.__all__},
    "loader": DataLoader(range(4), 2, num_workers=1, multiprocessing_context="spawn"),
    "callback": fastai_mpfix.PickleCheckCallback(strict=True),
    "error": fastai_mpfix.PickleCheckError(report),
}
Path(sys.argv[1]).write_bytes(pickle.dumps(things))
