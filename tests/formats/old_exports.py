"""Exports of every fastai application, with what they predict.

`old_exports.py FOLDER [KIND...]` writes them, on any fastai 2 from Python 3.8. Each archive in `old/` holds what it
wrote on one release, with the libraries of that time. A program that opens them runs this file first.
"""

import json
import sys
import tempfile

from fastai.collab import *
from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *

TEXTS = ["A good film, 1!", "It's a POOR film... 2 (don't see it)"]


def shade(path):
    return "light" if int(path.stem) % 2 else "dark"


def shades(path):
    return [shade(path), "third" if int(path.stem) % 3 else "other"]


def is_light(name):
    return int(name[:-4]) % 2 == 1


def mask_of(path):
    return (picture(int(path.stem))[..., 0] > 80).astype("uint8")


def point_of(path):
    return tensor([[int(path.stem) + 2.0, 9.0]])


def number_of(path):
    return float(path.stem)


def halve(x: TensorImage):
    return (x * 0.5).type(x.dtype)


class Lift(Transform):
    order = 30

    def __init__(self, amount):
        self.amount = amount

    def encodes(self, x: TensorImage):
        return x + self.amount

    def decodes(self, x: TensorImage):
        return x - self.amount


def picture(i):
    return (np.random.RandomState(i).rand(20, 28, 3) * (255 if i % 2 else 120)).astype("uint8")


def table():
    draws = np.random.RandomState(0)
    frame = pd.DataFrame({"user": draws.randint(0, 5, 64), "film": draws.randint(0, 7, 64), "age": draws.rand(64) * 50})
    frame["rating"], frame["keen"] = frame.film % 5 + 1.0, frame.user > 2
    frame["job"] = [["cook", "judge", "nurse", None][i % 4] for i in range(64)]
    frame["text"] = [TEXTS[user % 2] + f" number {film}" for user, film in zip(frame.user, frame.film)]
    frame.loc[::7, "age"] = np.nan
    return frame


def small_net(outputs):
    return nn.Sequential(
        ConvLayer(3, 4), ResBlock(1, 4, 4, stride=2), AdaptiveConcatPool2d(), Flatten(), LinBnDrop(8, outputs)
    )


def images(files, target, get_y, item_tfms, batch_tfms=None):
    block = DataBlock((ImageBlock, target), get_y=get_y, item_tfms=item_tfms, batch_tfms=batch_tfms)
    return block.dataloaders(files, bs=4, num_workers=0)


def texts(tokenizer, is_lm):
    blocks = [TextBlock(Tokenizer(tokenizer), min_freq=1, is_lm=is_lm, seq_len=8), CategoryBlock][: 2 - is_lm]
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=None if is_lm else ColReader("keen"))
    return block.dataloaders(table(), bs=4, seq_len=8, num_workers=0)


def lstm(make, dls, config, **options):
    small = {**config, "emb_sz": 4, "n_hid": 4, "n_layers": 2}
    return make(dls, AWD_LSTM, config=small, pretrained=False, metrics=accuracy, **options)


def tabular(target, **options):
    columns = {"cat_names": ["job", "user"], "cont_names": ["age"], "y_names": target}
    frame = table()[["job", "user", "age", target]]
    dls = TabularDataLoaders.from_df(frame, procs=[Categorify, FillMissing, Normalize], bs=8, **columns)
    return tabular_learner(dls, layers=[4], **options)


def ratings(**options):
    dls = CollabDataLoaders.from_df(table()[["user", "film", "rating"]], bs=8)
    return collab_learner(dls, n_factors=3, y_range=(0, 5.5), **options)


def augmented():
    effects = [*aug_transforms(size=12, min_scale=0.8), Saturation(), RandomErasing()]
    return [*effects, Normalize.from_stats(*imagenet_stats), Lift(0.25), halve]


def by_name(files):
    return ImageDataLoaders.from_name_func(".", files, is_light, item_tfms=Resize(16), bs=4, num_workers=0)


SMALL = {
    "single": lambda files: Learner(by_name(files), small_net(2), metrics=[error_rate, F1Score()]),
    "multi": lambda files: Learner(
        images(files, MultiCategoryBlock, shades, Resize(16, "pad")), small_net(4), metrics=accuracy_multi
    ),
    "augmented": lambda files: Learner(
        images(files, CategoryBlock, shade, RandomResizedCrop(16), augmented()), small_net(2)
    ),
    "segmentation": lambda files: Learner(
        images(files, MaskBlock(["off", "on"]), mask_of, Resize(16, "squish")), nn.Conv2d(3, 2, 1), metrics=Dice()
    ),
    "points": lambda files: Learner(images(files, PointBlock, point_of, Resize(16)), small_net(2)),
    "regression": lambda files: Learner(
        images(files, RegressionBlock, number_of, RatioResize(14)), small_net(1), metrics=rmse
    ),
    "tabular": lambda _: tabular("keen", metrics=[accuracy, Precision()]),
    "tabular_regression": lambda _: tabular("rating", y_range=(0, 6)),
    "collab": lambda _: ratings(),
    "text": lambda _: lstm(text_classifier_learner, texts(BaseTokenizer(), False), awd_lstm_clas_config, lin_ftrs=[4]),
    "text_lm": lambda _: lstm(language_model_learner, texts(BaseTokenizer(), True), awd_lstm_lm_config),
}
# These take megabytes each, so none is kept.
LARGE = {
    "resnet": lambda files: cnn_learner(by_name(files), resnet18, pretrained=False),
    "half": lambda files: Learner(by_name(files), nn.Sequential(nn.GELU(), small_net(2)), FocalLossFlat()).to_fp16(),
    "densenet": lambda files: Learner(images(files, CategoryBlock, shade, Resize(32)), densenet121(num_classes=2)),
    "xresnet": lambda files: Learner(by_name(files), xresnet18(n_out=2, sa=True, act_cls=Mish), opt_func=ranger),
    "unet": lambda files: unet_learner(
        images(files, MaskBlock(["off", "on"]), mask_of, Resize(40)), resnet18, pretrained=False, self_attention=True
    ),
    "collab_nn": lambda _: ratings(use_nn=True, layers=[4]),
    "text_spacy": lambda _: lstm(text_classifier_learner, texts(WordTokenizer(), False), awd_lstm_clas_config),
}


def items_for(kind, folder):
    if kind.startswith(("tabular", "collab")):
        return table()[:8].drop(columns=["keen", "rating"])
    return TEXTS if kind.startswith("text") else [folder / "17.png", folder / "18.png"]


def outcome(kind, learn, items, workers=0):
    """The raw predictions for `items`, and the decoded one for the first."""
    with learn.no_bar():
        if kind == "text_lm":
            numbers = learn.dls.test_dl(items).dataset[1][0]
            learn.model.reset()
            return learn.model.eval()(numbers[None])[0].flatten().tolist(), str(list(learn.dls.vocab[:20]))
        chances = learn.get_preds(dl=learn.dls.test_dl(items, num_workers=workers))[0].flatten().tolist()
        if kind in ("collab", "collab_nn"):  # fastai cannot `predict` with these.
            return chances, ""
        label = learn.predict(items.iloc[0] if kind.startswith("tabular") else items[0])[kind.startswith("tabular")]
    is_numbers = kind in ("segmentation", "unet", "points", "regression", "tabular_regression")
    return chances, np.asarray(label, float).round(3).tolist() if is_numbers else str(list(L(label)))


def pictures(folder):
    for i in range(19):
        Image.fromarray(picture(i)).save(folder / f"{i}.png")
    return [folder / f"{i}.png" for i in range(16)]


def write(target, folder, kinds):
    target.mkdir(parents=True, exist_ok=True)
    for kind in kinds or SMALL:
        set_seed(0)
        learn = {**SMALL, **LARGE}[kind](pictures(folder))
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
        learn.path = Path(".")
        learn.export(target / f"{kind}.pkl")
        expected = outcome(kind, load_learner(target / f"{kind}.pkl"), items_for(kind, folder))
        (target / f"{kind}.json").write_text(json.dumps(expected))


def check(path, learn, folder, workers=0):
    chances, label = outcome(path.stem, learn, items_for(path.stem, folder), workers)
    expected_chances, expected_label = json.loads(path.with_suffix(".json").read_text())
    assert np.allclose(chances, expected_chances, atol=1e-4), f"{path}: {chances[:4]} for {expected_chances[:4]}"
    is_same = label == expected_label if isinstance(label, str) else np.allclose(label, expected_label, atol=2e-3)
    assert is_same, f"{path}: {label} for {expected_label}"


if __name__ == "__main__" and sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch), sys.argv[2:])
