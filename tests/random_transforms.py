"""Seeded hierarchies of transforms, and which rule each takes for each input.

`random_transforms.py write COUNT` runs under fastcore 1.7, and stores them as fastai 2.7 did. `read COUNT` defines the
classes again, as a loading program does, and opens the files with the package. Each prints its choices as JSON.
"""

import io
import json
import pickle
import random
import sys
import warnings
from collections.abc import Callable  # noqa: F401 (the generated code uses it)
from types import SimpleNamespace
from typing import Any  # noqa: F401

import dill
import torch

warnings.simplefilter("ignore")
MODE, COUNT = sys.argv[1], int(sys.argv[2])
if MODE == "write":
    from fastcore.transform import Transform
else:
    from fastai.learner import load_learner
    from fasttransform import Transform

    import fastai_mpfix  # noqa: F401


# A diamond of classes that can be imported, since dill would store copies of this script's own.
Base, Left, Right, Both, Other = Exception, OSError, ValueError, io.UnsupportedOperation, bytes
INPUTS = [Base(), Left(), Right(), Both(), Other(), 1, True, 1.5, [1]]
KINDS = "Base Left Right Both Other int bool object".split()


def arguments(draw):
    one, other = draw.sample(KINDS[:-1], 2)
    usual = [f"x: {kind}" for kind in KINDS] + ["x", f"x: {one} | {other}", f"x: {other} | {one}"]
    pair = f"x: ({one}, {other})" if MODE == "write" else f"x: {one} | {other}"  # plum refuses a tuple.
    odd = [pair, f"x: {one}, gain: float = 1.0", f"x: {one}, gain=1.0", "x, gain: int = 1"]
    odd += [f"x: {one}, gain: object = 1", "x: Callable", "x: Any", "x: list[int]", "x: list"]
    return draw.choice(usual if draw.random() < 0.7 else odd)


def can_be_bases(names):
    try:
        type(Transform)("Trial", tuple(globals()[name] for name in names), {})
    except TypeError:
        return False
    return True


def define(seed):
    """Define one hierarchy in this module, and return an instance of each class and two made from functions."""
    draw, names = random.Random(seed), []

    def rule(owner, indent=""):
        step = draw.choice(["encodes", "encodes", "decodes"])
        return f"{indent}def {step}(self, {arguments(draw)}): return '{owner} {draw.randrange(10**6)}'\n"

    for number in range(draw.randint(1, 5)):
        name, bases = f"Transform_{seed}_{number}", draw.sample(names, min(len(names), draw.choice([0, 1, 1, 2])))
        bases = bases if can_be_bases(bases) else bases[:1]
        body = "".join(rule(name, "    ") for _ in range(draw.randint(0, 4)))
        exec(f"class {name}({', '.join(bases) or 'Transform'}):\n    pass\n{body}", globals())
        names.append(name)
    classes = [globals()[name] for name in names]
    added = draw.choice(names)
    exec(f"@{added}\n{rule('added')}" if seed % 3 == 0 and len(names) == 1 else "", globals())
    exec(f"def function_{seed}({arguments(draw)}): return 'function'", globals())
    function = globals()[f"function_{seed}"]
    return [*(cls() for cls in classes), Transform(function), draw.choice(classes)(function)]


def choices(transforms):
    def label(result):
        return result if isinstance(result, str) else "unchanged"

    return [[label(step(x)) for step in (each, each.decode) for x in INPUTS] for each in transforms]


hierarchies = [define(seed) for seed in range(COUNT)]
if MODE == "write":
    for module in (pickle, dill):  # One stores a class's name, and the other the class.
        torch.save(SimpleNamespace(dls=None, hierarchies=hierarchies), f"{module.__name__}.pkl", module)
    json.dump({"then": [choices(each) for each in hierarchies]}, sys.stdout)
else:
    seen = {}
    for name in ("pickle", "dill"):
        loaded = load_learner(f"{name}.pkl", cpu=False)
        seen[name] = [choices(each) for each in loaded.hierarchies]
    json.dump(seen, sys.stdout)
