import functools
import operator
import pickle
import threading
from pathlib import Path

import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    FuncSplitter,
    ImageBlock,
    Pipeline,
    RandomSplitter,
    RegexLabeller,
    TensorImage,
    Transform,
    get_image_files,
    parent_label,
    using_attr,
)

from fastai_mpfix import PickleCheckError, picklable
from fastai_mpfix.pickling import portable

from support import run_script


def again(obj):
    return pickle.loads(pickle.dumps(obj))


def scaler(factor):
    def scale(x: TensorImage):
        return x * factor

    return scale


def test_a_closure_becomes_a_real_partial():
    partial = picklable(scaler(3))
    for each in (partial, again(partial)):
        assert type(each) is functools.partial and each.__name__ == "scale"
        assert each.keywords == {"factor": 3} and each.__annotations__ == {"x": TensorImage}
        assert each(2, factor=5) == 10 and each(2) == 6


def test_transform_dispatches_on_the_annotation():
    for transform in (again(Transform(picklable(scaler(3)))), again(picklable(Pipeline([scaler(3)])))):
        assert transform(TensorImage([1])).item() == 3 and transform(torch.tensor([1])).item() == 1


def test_what_travels_is_left_and_what_is_no_function_is_refused():
    partial = picklable(scaler(2))
    assert picklable(parent_label) is parent_label and picklable(partial) is partial
    with pytest.raises(TypeError, match="takes a function"):
        picklable([lambda: 1])


def test_a_counter_keeps_counting_and_leaves_the_original():
    def counter(count=0):
        def step():
            nonlocal count
            count += 1
            return count

        return step

    original = counter()
    partial = picklable(original)
    assert [partial(), partial(), again(partial)(), original()] == [1, 2, 3, 1]


def test_an_unpicklable_captured_value_is_named():
    guard = threading.Lock()
    with pytest.raises(PickleCheckError, match="`guard`"):
        picklable(lambda: guard.locked())


def test_another_python_gets_the_source_or_an_error(monkeypatch):
    with_source, without = pickle.dumps(picklable(scaler(3))), pickle.dumps(picklable(eval("lambda: 1")))
    version = portable.python_version()
    assert b"x * factor" in with_source and version.encode() in with_source
    monkeypatch.setattr(portable, "python_version", lambda: "3.99")
    monkeypatch.setattr(portable._Bytecode, "build", None)
    assert pickle.loads(with_source)(2) == 6
    with pytest.raises(pickle.UnpicklingError, match=f"Python {version}.*Python 3.99"):
        pickle.loads(without)


def test_loading_leaves_the_user_s_class_alone():
    class Gain:
        def value(self):
            return 1

    data, method = pickle.dumps(picklable(lambda: Gain())), Gain.value
    assert type(pickle.loads(data)()) is Gain and Gain.value is method


def test_everything_reaches_a_new_process(tmp_path, digits):
    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        return n != 0 and even(n - 1)

    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    class Scan(TensorImage):
        pass

    def brighter(x: Scan):
        return x + 1

    inner = scaler(2)
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_items=lambda path: get_image_files(path).sorted()[::10],
        get_y=[Pipeline([RegexLabeller(r"(\d)\.png$"), operator.itemgetter(0), using_attr(lambda x: x(), "upper")])],
        splitter=FuncSplitter(lambda path: path.parent.name == "9"),
        item_tfms=[Transform(scaler(1)), functools.partial(lambda x, unused: x, unused=0)],
    )
    block.getters[0] = functools.partial(Path)
    before, turned = dict(vars(block)), block.picklable()
    assert vars(block) == before
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(block)
    functions = [
        picklable(each) for each in (even, factorial, lambda x: inner(x) + 1, RandomSplitter(seed=1), brighter)
    ]
    dls = turned.dataloaders(digits, bs=4, num_workers=0)
    (tmp_path / "all.pkl").write_bytes(pickle.dumps((functions, turned, dls)))
    code = f"""
        import pickle
        (even, factorial, nested, split, brighter), block, dls = pickle.load(open("all.pkl", "rb"))
        fresh = block.dataloaders({str(digits)!r}, bs=4, num_workers=0)
        print(even(10), factorial(5), nested(3), len(split(range(10))[1]), brighter.__annotations__["x"].__name__)
        print(dls.valid.one_batch()[1].tolist(), fresh.valid.one_batch()[1].tolist())
    """
    labels = dls.valid.one_batch()[1].tolist()
    assert run_script(tmp_path, code).splitlines() == ["True 120 7 2 Scan", f"{labels} {labels}"]


@pytest.mark.parametrize("travel", [lambda f: f, lambda f: pickle.loads(pickle.dumps(f))], ids=["here", "loaded"])
def test_a_keyword_holds_for_its_own_call_alone(travel):
    factor, calls = 3000, 1000

    def scale(values):
        nonlocal calls
        calls += 1
        for value in values:
            yield value * factor, calls

    scaled = travel(picklable(scale))
    pairs = zip(scaled([1, 2]), scaled([1, 2], factor=10))
    assert [(first, second) for (first, _), (second, _) in pairs] == [(3000, 10), (6000, 20)]
    assert next(scaled([1]))[1] + 1 == next(scaled([1]))[1]
