"""What a spawned worker logs, warns of and prints arrives once; and library set-up carries over."""

import logging
import threading
import warnings

import pytest
from PIL import Image, ImageFile

from support import Items, run_script, values

pytestmark = pytest.mark.usefixtures("spawn")


def test_records_reach_the_handlers_once_at_the_parent_s_levels(caplog):
    def item(i):
        logger = logging.getLogger("readings.left")
        logger.debug("detail %d", i)
        logger.info("item %d", i, extra={"guard": threading.Lock()})
        try:
            return 1 / i
        except ZeroDivisionError:
            thread = threading.Thread(target=logging.error, args=("from a thread",))
            thread.start(), thread.join()
            logger.exception("replaced")

    with caplog.at_level(logging.INFO, "readings"):
        values(Items(item, 2))
    assert sorted(caplog.messages) == ["from a thread", "item 0", "item 1", "replaced"]
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()
    values(Items(item, 1))
    assert sorted(caplog.messages) == ["from a thread", "replaced"]


def test_a_replayed_script_s_handlers_write_each_line_once(tmp_path):
    code = """
        import logging, sys, torch, fastai_mpfix
        logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
        logging.root.addHandler(logging.FileHandler("log"))
        def item(i): logging.info("item %d", i)
        if __name__ == "__main__":
            options = dict(num_workers=1, collate_fn=item, multiprocessing_context="spawn")
            list(torch.utils.data.DataLoader(range(2), None, **options))
    """
    lines = ["item 0", "item 1"]
    assert run_script(tmp_path, code, quiet=True).splitlines() == lines == (tmp_path / "log").read_text().splitlines()


def test_a_warning_arrives_with_its_class_and_line_and_is_shown_once():
    class Suspicious(UserWarning):
        pass

    def item(i):
        warnings.warn("a blank frame", Suspicious, stacklevel=1)

    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            values(Items(item)), values(Items(item))
        (warning,) = [each for each in caught if each.category is Suspicious]
        assert (warning.filename, warning.lineno) == (__file__, item.__code__.co_firstlineno + 1)


def test_a_record_is_filtered_once_and_arrives_whole(helper, caplog):
    module = helper("""
        import logging
        log = logging.getLogger(__name__)
        def tag(record):
            record.msg = "+" + record.msg
            return True
        log.addFilter(tag)
        def item(i): log.warning("item %d", i, extra={"box": [1, 2]})
    """)
    values(Items(module.item, 1))
    assert [(each.msg, each.args, each.box) for each in caplog.records] == [("+item %d", (0,), [1, 2])]


def test_a_warning_with_arguments_of_its_own_arrives():
    class Odd(UserWarning):
        def __init__(self, low, high):
            super().__init__(f"{low} to {high}")

    with pytest.warns(Odd, match="0 to 9"):
        assert values(Items(lambda i: warnings.warn(Odd(i, 9), stacklevel=1) or i, 1)) == [0]


def test_a_filter_for_a_library_s_category_holds_in_a_worker():
    def item(i):
        try:
            warnings.warn("too large", Image.DecompressionBombWarning, stacklevel=1)
        except Image.DecompressionBombWarning:
            return "raised"

    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        assert values(Items(item, 1)) == ["raised"]


def test_a_pillow_plug_in_comes_and_goes(tmp_path, monkeypatch):
    class ScanFile(ImageFile.ImageFile):
        format = "SCAN"

        def _open(self):
            self._size, self._mode = (3, 2), "L"

    (tmp_path / "a.scan").write_bytes(b"SCAN" * 9)
    widths = Items(lambda i: Image.open(tmp_path / "a.scan").width, 1)
    Image.init()
    with monkeypatch.context() as change:
        change.setattr(Image, "ID", list(Image.ID))
        change.setattr(Image, "OPEN", dict(Image.OPEN))
        Image.register_open("SCAN", ScanFile, lambda start: start.startswith(b"SCAN"))
        assert values(widths) == [3]
    with pytest.raises(Image.UnidentifiedImageError):
        values(widths)


def test_a_pillow_plug_in_that_was_put_first_is_tried_first(tmp_path, monkeypatch):
    class ScanFile(ImageFile.ImageFile):
        format = "SCAN"

        def _open(self):
            self._size, self._mode = (3, 2), "L"

    Image.new("L", (5, 5)).save(tmp_path / "a.scan", "PNG")
    Image.init()
    monkeypatch.setattr(Image, "ID", ["SCAN", *Image.ID])
    monkeypatch.setitem(Image.OPEN, "SCAN", (ScanFile, lambda start: b"PNG" in start))
    formats = Items(lambda i: Image.open(tmp_path / "a.scan").format, 1)
    assert values(formats) == [formats[0]] == ["SCAN"]


def test_opencv_s_thread_count():
    cv2 = pytest.importorskip("cv2")
    before = cv2.getNumThreads()
    cv2.setNumThreads(before + 3)
    try:
        assert values(Items(lambda i: cv2.getNumThreads(), 1)) == [cv2.getNumThreads()]
    finally:
        cv2.setNumThreads(before)
