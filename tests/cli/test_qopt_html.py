"""`qopt check --html`, read back with an HTML parser."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.models import model_of

HOSTILE = '</title><script>alert("x")</script>&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def tips(self):
        return [text for text in self.texts if re.fullmatch(r".*\d: \d+ wrong", text)]


def saturating(qopt_main, op, x, w, target="onnxruntime-avx2"):
    one, zeros = np.float32(1), {"zx": np.uint8(0), "zw": np.int8(0)}
    nodes = f"y = {op}(x, one, zx, w, one, zw, sy, zx)"
    model = model_of(nodes, {"x": x}, w=w, one=one, sy=np.float32(300), **zeros)
    model.graph.node[0].name = HOSTILE
    onnx.save(model, "model.onnx")
    np.save("x.npy", x)
    flags = "--input", "x.npy", "--target", target, "--html", "page.html"
    return qopt_main("check", "model.onnx", *flags).status, Page("page.html")


@pytest.fixture
def image():
    """Only channel 2 at row 1, column 3 has a pair of products beyond int16."""
    x, w = np.ones((1, 2, 4, 5), np.uint8), np.ones((3, 2, 1, 1), np.int8)
    x[0, :, 1, 3], w[2] = 255, 127
    return "QLinearConv", x, w


def test_it_shows_where_a_convolution_is_wrong(qopt_main, image):
    status, page = saturating(qopt_main, *image)
    assert status == 1 and "pair-saturation" in page.texts
    assert page.tips() == ["channel 2: 1 wrong", "row 1, column 3: 1 wrong"]
    # 216 became 109 in one of 60 elements.
    assert f"{HOSTILE}: own error {107 / 60**0.5:.3g}" in page.texts


def test_many_channels_share_bars(qopt_main):
    x, w = np.uint8([[1, 1], [255, 255]]), np.ones((2, 1000), np.int8)
    w[:, [997, 999]] = 127
    _, page = saturating(qopt_main, "QLinearMatMul", x, w)
    assert page.tips() == ["channel 996 to 999: 2 wrong", "position 1: 2 wrong"]


def test_names_stay_text_and_nothing_is_fetched(qopt_main, image):
    _, page = saturating(qopt_main, *image)
    assert HOSTILE in page.texts
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
    assert links == {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}


def test_an_exact_model_has_only_its_table(qopt_main, image):
    status, page = saturating(qopt_main, *image, target="integer")
    assert status == 0 and "model.onnx: exact" in page.texts
    assert {"table", "section", "svg"} & {tag for tag, _ in page.tags} == {"table"}
