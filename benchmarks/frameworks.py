"""Trains in other frameworks with spawned workers, with the package and without, and prints a table of the runs."""

import importlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3
SIDES = ["stock", "ours", "ours, persistent", "ours, reuse_workers"]


class Rows(Dataset):
    "Each row says which epoch the dataset was last told of."

    epoch = 0

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": torch.tensor([index / 64]), "labels": torch.tensor([index / 32]), "epoch": self.epoch}


class Model(torch.nn.Linear):
    "It also keeps the record of a run."

    def __init__(self, rows: Rows) -> None:
        super().__init__(1, 1)
        self.rows, self.ends, self.sees_edits = rows, list[float](), True

    def forward(self, x: torch.Tensor, labels: torch.Tensor, epoch: torch.Tensor) -> dict[str, torch.Tensor]:
        self.sees_edits &= not self.training or int(epoch[0]) == self.rows.epoch
        return {"loss": (super().forward(x) - labels).square().mean()}

    def end_epoch(self) -> None:
        self.ends.append(time.perf_counter())
        self.rows.epoch += 1


def lightning(model: Model, persistent: bool) -> Any:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch: dict[str, Any], _: int) -> torch.Tensor:
            return self.model(**batch)["loss"]

        def validation_step(self, batch: dict[str, Any], _: int) -> None:
            self.model(**batch)

        def on_train_epoch_end(self) -> None:
            self.model.end_epoch()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    loaders = [DataLoader(model.rows, 8, num_workers=2, persistent_workers=persistent) for _ in range(2)]
    trainer = Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, *loaders)
    return trainer


def transformers(model: Model, persistent: bool) -> Any:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class EndsEpochs(TrainerCallback):
        def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
            model.end_epoch()

    loading = {"dataloader_num_workers": 2, "dataloader_persistent_workers": persistent}
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder, num_train_epochs=EPOCHS, eval_strategy="epoch", save_strategy="no", **loading
        )
        trainer = Trainer(model, options, train_dataset=model.rows, eval_dataset=model.rows, callbacks=[EndsEpochs()])
        trainer.train()
    return trainer


def torchdata(model: Model, persistent: bool) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(model.rows, 8, num_workers=2, persistent_workers=persistent)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
        model.end_epoch()
    return loader


FRAMEWORKS = {train.__name__: train for train in (lightning, transformers, torchdata)}


def run(framework: str, side: str) -> dict[str, Any]:
    persistent = "persistent" in side
    if side != "stock":
        importlib.import_module("fastai_mpfix").enable_mpfix(reuse_workers="reuse_workers" in side)
    multiprocessing.set_start_method("spawn")
    torch.manual_seed(0)
    model = Model(Rows())
    holder = FRAMEWORKS[framework](model, persistent)  # Kept, since persistent workers end with it.
    workers = sum("spawn_main" in str(child.cmdline()) for child in psutil.Process().children())
    del holder
    weights = [parameter.item() for parameter in model.parameters()]
    return {
        "seconds": model.ends[-1] - model.ends[-2],
        "workers": workers,
        "edits": model.sees_edits,
        "weights": weights,
    }


def main() -> None:
    print("| Framework | Run | Last epoch, seconds | Workers | Sees edits | Weights |\n" + "|---" * 6 + "|")
    for framework in filter(importlib.util.find_spec, FRAMEWORKS):
        runs = {}
        for side in SIDES:
            done = subprocess.run([sys.executable, __file__, framework, side], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr)
            each = runs[side] = json.loads(done.stdout.splitlines()[-1])
            cells = [f"{framework} {importlib.metadata.version(framework)}", side, f"{each['seconds']:.2f}"]
            cells += [str(each["workers"]), "yes" if each["edits"] else "no"]
            cells.append("same" if each["weights"] == runs["stock"]["weights"] else "differ")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print("\n" + json.dumps(run(*sys.argv[1:])))
    else:
        main()
