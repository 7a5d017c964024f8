"""Other ways to load a fastai loader's items with 2 cores. Each gives a function that makes one pass over them."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, default_collate

Pass = Callable[[], Iterable[Any]]


class AsTorchDataset(torch.utils.data.Dataset):
    "The items of a fastai loader, for torch's own."

    def __init__(self, dl: Any) -> None:
        self.dataset, self.after_item, self.count = dl.dataset, dl.after_item, dl.n

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.after_item(self.dataset[index])


def _order(dl: Any) -> BatchSampler:
    return BatchSampler(RandomSampler(range(dl.n)) if dl.shuffle else range(dl.n), dl.bs, dl.drop_last)


def _batch_maker(dl: Any) -> Callable[[list[int]], Any]:
    items = AsTorchDataset(dl)
    return lambda indices: default_collate([items[index] for index in indices])


def _finished(dl: Any, batches: Iterable[Any]) -> Iterator[Any]:
    return (dl.after_batch(tuple(batch) if isinstance(batch, list) else batch) for batch in batches)


def persistent(dl: Any) -> Pass:
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(AsTorchDataset(dl), dl.bs, dl.shuffle, drop_last=dl.drop_last, **options)
    return lambda: _finished(dl, loader)


def spdl_threads(dl: Any) -> Pass:
    from spdl.dataloader import DataLoader

    loader = DataLoader(_order(dl), preprocessor=_batch_maker(dl), num_threads=2, output_order="input")
    return lambda: _finished(dl, loader)


def torchdata_threads(dl: Any) -> Pass:
    from torchdata import nodes

    loader = nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(_order(dl)), _batch_maker(dl), num_workers=2))
    return lambda: _finished(dl, loader)


def grain_processes(dl: Any) -> Pass:
    "grain starts its processes anew for each iterator, so it gets one that never ends. It moves arrays, not tensors."
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    order, make = list(_order(dl)), _batch_maker(dl)
    classes = [type(part) for part in make(order[0])]
    arrays = grain.MapDataset.source(order).repeat().map(lambda indices: [part.numpy() for part in make(indices)])
    serial = arrays.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    stream = iter(serial.mp_prefetch(grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=2)))

    def next_batch() -> list[torch.Tensor]:
        return [torch.from_numpy(array).as_subclass(cls) for array, cls in zip(next(stream), classes)]

    return lambda: _finished(dl, (next_batch() for _ in order))


def _do_half(loaders: list[Any], half: int, parent: Connection) -> None:
    torch.set_num_threads(1)
    while parent.recv():
        for dl in loaders:
            for _ in _finished(dl, map(_batch_maker(dl), (indices[half::2] for indices in _order(dl)))):
                pass
        parent.send("done")


def limit(loaders: list[Any]) -> Pass:
    "A whole epoch by two warm processes, each of which makes half of every batch and hands nothing over."
    connections = []
    for half in range(2):
        here, there = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=_do_half, args=(loaders, half, there), daemon=True).start()
        connections.append(here)

    def epoch() -> list[str]:
        for each in connections:
            each.send("go")
        return [each.recv() for each in connections]

    return epoch


FOR_EACH_LOADER = {
    "torch persistent": persistent,
    "SPDL threads": spdl_threads,
    "torchdata threads": torchdata_threads,
    "grain": grain_processes,
}
