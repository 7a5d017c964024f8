"""Times `export` and `load_learner` for a ResNet-18, with the patches off and on in turns. It prints JSON."""

import json
import sys
import time
from pathlib import Path

import workloads
from fastai.vision.all import load_learner, resnet18, vision_learner

from fastai_mpfix import disable_mpfix, enable_mpfix

ROUNDS = 31


def measure(folder: Path) -> dict[str, dict[str, list[float]]]:
    learn = vision_learner(workloads.photos(folder, 2), resnet18, pretrained=False, path=folder)
    samples: dict[str, dict[str, list[float]]] = {name: {"stock": [], "ours": []} for name in ("exporting", "loading")}
    for _ in range(ROUNDS):
        for side, switch in (("stock", disable_mpfix), ("ours", enable_mpfix)):
            switch()
            began = time.perf_counter()
            learn.export(f"{side}.pkl")
            exported = time.perf_counter()
            load_learner(folder / f"{side}.pkl")
            samples["exporting"][side].append(exported - began)
            samples["loading"][side].append(time.perf_counter() - exported)
    return samples


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
