"""Turns the samples of the last run into the tables and the charts that the docs show."""

import itertools
import json
import operator
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import nbformat
from epochs import BESIDE_PEERS, WITH_NEW_WORKERS, WORKLOADS
from matplotlib.figure import Figure

SAMPLES = Path(__file__).with_name("samples.json")
DOCS = Path(__file__).parent.parent / "nbs"
SERIAL, FORK = ["num_workers=0"], ["stock fork"]
PEERS = ["torch persistent", "grain", "SPDL threads", "torchdata threads"]
TARGETS = [  # The workload, our configuration, its peers, and the highest ratio that will do.
    ("tiny", "ours kept", FORK, 0.33),
    *[(name, "ours kept", PEERS, 0.9) for name in BESIDE_PEERS],
    ("manifest", "ours kept", FORK, 1.0),
    *[(name, "ours kept", ["limit"], most) for name, most in (("digits", 1.1), ("photos", 1.1), ("arrays", 1.15))],
    *[(name, "ours fork", FORK, 1.05) for name in WORKLOADS],
    ("digits", "ours forkserver", FORK, 1.3),
    *[(name, "ours forkserver", ["stock forkserver"], 0.15) for name in WITH_NEW_WORKERS],
    *[(name, "ours spawn", ["stock spawn"], 0.7) for name in WITH_NEW_WORKERS],
]
MEMORY_TARGETS = {"paths": 1.0, "records": 1.0, "DataBlock": 1.3}


def rounded(number: str | float) -> float:
    return float(f"{float(number):.4g}")


def summary(values: list[float]) -> str:
    "The median, and half the distance between the quartiles."
    if len(values) == 1:
        return f"{values[0]:.2f}"
    low, middle, high = quantiles(values, method="inclusive")
    places = 0 if middle >= 100 else 1 if middle >= 10 else 2 if middle >= 1.1 else 3
    return f"{middle:.{places}f}&nbsp;±{(high - low) / 2:.{places}f}"


def table(heading: str, columns: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [columns, ["---"] * len(columns), *rows]]
    return f"### {heading}\n\n" + "\n".join(lines) + "\n"


def target_row(label: str, samples: dict[str, list[float]], ours: str, peers: list[str], most: float) -> list[str]:
    "Against the best of those `peers` that were measured. The spread is that of the ratios of single turns."
    peer = min((name for name in peers if name in samples), key=lambda name: median(samples[name]))
    ratio = median(samples[ours]) / median(samples[peer])
    text = f"**{ratio:.2f}**"
    if len(samples[ours]) > 1:
        theirs = samples[peer] if len(samples[peer]) == len(samples[ours]) else itertools.repeat(median(samples[peer]))
        low, _, high = quantiles(map(operator.truediv, samples[ours], theirs), method="inclusive")
        text += f"&nbsp;±{(high - low) / 2:.2f}"
    return [label, ours, peer, text, f"{most}" + " (missed)" * (ratio > most)]


def explaining_tables(run: dict[str, Any]) -> list[str]:
    columns = run["parts"]
    parts = [
        [part, *(f"{1000 * median(each[part]):.0f}" for each in columns.values())]
        for part in next(iter(columns.values()))
    ]
    forked = []
    for name, samples in run["forked"].items():
        cells = []
        for who in ("stock fork", "ours fork"):
            total, workers = median(samples[who]), median(samples[f"{who}, workers"])
            cells.append(f"{1000 * (total - workers):.0f} + {1000 * workers:.0f}")
        forked.append([name, *cells])
    growth = [[name, f"{each['time']:.1f}", f"{each['memory']:.1f}"] for name, each in run["growth"].items()]
    gains = [[name, summary(ratios)] for name, ratios in run["optimisations"].items()]
    return [
        table("Where an epoch's milliseconds go", ["Part", *columns], parts),
        table("A forked loop's milliseconds, in the main process + in workers", ["Workload", "Stock", "Ours"], forked),
        table("Growth", ["Change", "Time", "Memory"], growth),
        table("Processor time without an optimisation, over that with it", ["Optimisation", "Ratio"], gains),
    ]


def tables(run: dict[str, Any]) -> str:
    later, first, memory = run["later"], run["first"], run["memory"]
    targets = [target_row(f"later epochs, {name}", later[name], *rest) for name, *rest in TARGETS]
    targets.append(target_row("first epoch, digits", first, "ours kept", ["stock spawn"], 0.33))
    targets.append(target_row("memory, digits", memory, "ours kept", ["torch persistent"], 0.7))
    for name, samples in run["forked"].items():
        targets.append(target_row(f"processor time, {name}", samples, "ours fork", FORK, 1.05))
    for (name, most), method in itertools.product(MEMORY_TARGETS.items(), ("fork", "spawn")):
        targets.append(target_row(f"memory, {name}", run["items"][name], f"shared_list {method}", SERIAL, most))
    targets.append(target_row("reading an item", run["read"], "shared_list", ["packed by hand"], 1.0))
    targets.append(target_row("first batch, shared_list", run["first_batch"], "a million items", ["10,000 items"], 1.5))
    targets.append(target_row("a scan of the photos", run["scan"], "find_bad_items", ["an epoch"], 1.1))
    for action in ("exporting", "loading"):
        targets.append(target_row(f"{action} a ResNet-18", run[action], "ours", ["stock"], 1.2))
    items = [[name, *(f"{each[name][0]:.0f}" for each in run["items"].values())] for name in run["items"]["paths"]]
    times = [
        [name, *(summary(samples[name]) if name in samples else "" for samples in later.values())]
        for name in later["digits"]
    ]
    starts = [[name, summary(first[name]), summary(memory[name])] for name in first]
    slowest = max(run["operations"], key=lambda name: median(run["operations"][name]))
    costs = {
        "Importing `fastai.basics` and the package, over `fastai.basics` alone": run["import"],
        f"The most slowed of {len(run['operations'])} tensor operations (`{slowest}`)": run["operations"][slowest],
        "Assigning an attribute of a `TensorImage`, which is watched for hidden methods": run["assignment"],
        **{f"{name.capitalize()} after 200 more epochs of arrays": ratio for name, ratio in run["drift"].items()},
        **{f"`same_batches` on the digits, {name}": ratios for name, ratios in run["same_batches"].items()},
        "Noting each item of the digits, so that a failure can name it": run["tracking"],
        "`check_pickle` finding one lock in a million rows, over one dump": run["search"],
        **{f"Seconds that the callback adds to {name}": each for name, each in run["callback"].items()},
    }
    parts = [
        f"Measured on {run['machine']}.\n",
        table("Ratios", ["Measure", "Configuration", "Against", "Ratio", "Target"], targets),
        table("Seconds for each later epoch", ["Configuration", *later], times),
        *explaining_tables(run),
        table("Starting, on the digits", ["Configuration", "First epoch, seconds", "Memory, MB"], starts),
        table("Megabytes for a million items, with 4 workers", ["Configuration", *run["items"]], items),
        table("What the package costs", ["Measure", "Result"], [[name, summary(each)] for name, each in costs.items()]),
    ]
    return "\n".join(parts)


def chart(later: dict[str, dict[str, list[float]]]) -> Figure:
    colours = {"num_workers=0": "#c4c8cc", "stock fork": "#8d949b", "torch persistent": "#8d949b"}
    colours |= {"ours fork": "#6fb1e0", "ours kept": "#1668a8", "limit": "#3c4248"}
    figure = Figure(figsize=(6.4, 7.6), layout="constrained")
    figure.suptitle("Seconds for an epoch with 2 workers (shorter is better)", fontsize=12)
    for axes, (workload, samples) in zip(figure.subplots(len(later)), later.items()):
        names = [name for name in colours if name in samples]
        seconds = [median(samples[name]) for name in names]
        axes.bar_label(axes.barh(names, seconds, color=[colours[name] for name in names]), fmt="%.2f", padding=3)
        slowest = f"  (stock spawn: {median(samples['stock spawn']):.0f} s)" if "stock spawn" in samples else ""
        axes.set_title(workload + slowest, loc="left", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.12 * max(seconds)), ylim=(len(colours) - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0)
    return figure


def memory_chart(items: dict[str, dict[str, list[float]]]) -> Figure:
    colours = ["#c4c8cc", "#8d949b", "#8d949b", "#6fb1e0", "#1668a8"]
    figure = Figure(figsize=(6.4, 4.8), layout="constrained")
    figure.suptitle("Memory of a million items with 4 workers, over that with none", fontsize=12)
    ratios = {kind: [size / each["num_workers=0"][0] for (size,) in each.values()] for kind, each in items.items()}
    for axes, kind in zip(figure.subplots(len(items)), items):
        axes.bar_label(axes.barh(list(items[kind]), ratios[kind], color=colours), fmt="%.2f", padding=3)
        axes.set_title(kind, loc="left", fontsize=11)
        longest = max(map(max, ratios.values()))
        axes.set(xticks=[], xlim=(0, 1.12 * longest), ylim=(len(colours) - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0)
    return figure


def main() -> None:
    run = json.loads(SAMPLES.read_text())
    text = tables(run)
    page = nbformat.read(DOCS / "benchmarks.ipynb", as_version=4)
    next(cell for cell in page.cells if cell.source.startswith("Measured on")).source = text.strip()
    nbformat.write(page, DOCS / "benchmarks.ipynb")
    chart(run["later"]).savefig(DOCS / "images" / "epochs.png", dpi=110)
    memory_chart(run["items"]).savefig(DOCS / "images" / "memory.png", dpi=110)
    print(text.replace("&nbsp;", " "))


if __name__ == "__main__":
    main()
