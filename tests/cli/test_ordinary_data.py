"""The data that people have works, and a refusal names the real cause."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import qopt
from qopt.interpreter.control import ArrayControl

X = np.arange(15, dtype=np.float32).reshape(5, 3) - 7


def model(graph):
    header = '<ir_version: 10, opset_import: ["": 21, "vendor": 1]> g '
    return onnx.parser.parse_model(header + graph)


def identity(element):
    return qopt.load(model(f"({element}[N] x) => ({element}[N] y) {{ y = Identity(x) }}"))


def dense():
    weights = "<float[3,2] w = {1, 2, 3, 4, 5, 6}>"
    return qopt.load(model(f"(float[N,3] x) => (float[N,2] y) {weights} {{ y = MatMul(x, w) }}"))


@pytest.mark.parametrize(
    ("element", "given", "wanted"),
    [
        ("float", np.float64([0.1, -np.inf]), np.float32([0.1, -np.inf])),
        ("float16", np.float32([65519]), np.float16([65504])),
        ("int64", np.uint8([255]), np.int64([255])),
        ("int8", np.int64([-128, 127]), np.int8([-128, 127])),
        ("int32", np.bool_([True]), np.int32([1])),
        ("bool", np.int64([0, 1]), np.bool_([False, True])),
    ],
)
def test_what_fits_is_converted(element, given, wanted):
    np.testing.assert_array_equal(qopt.run(identity(element), [given])["y"], wanted, strict=True)


@pytest.mark.parametrize(
    ("element", "given", "cause"),
    [
        ("float", np.float64([1e39]), "cannot hold 1e"),
        ("float", [1e39], "cannot hold 1e"),
        ("float16", np.float32([65520]), "cannot hold 65520"),
        ("int8", np.uint8([200]), "cannot hold 200"),
        ("uint64", np.int64([-1]), "cannot hold -1"),
        ("int64", np.uint64([2**63]), "cannot hold 9223372036854775808"),
        ("int32", [0.5], "cannot hold 0.5"),
        ("bool", np.int8([2]), "cannot hold 2"),
        ("float", np.uint8([1]), "not uint8"),
        ("int32", np.float32([1]), "not float32"),
    ],
)
def test_what_does_not_fit_is_refused(element, given, cause):
    with pytest.raises(qopt.Error, match=f"input 'x' must be .*{cause}"):
        qopt.run(identity(element), [given])


@pytest.mark.parametrize("batch", ["N", 1, 2, 4, 5, 8])
def test_one_result_for_each_sample(batch, qopt_main):
    onnx.save(model(f"(float[{batch},3] x) => (float[{batch},3] y) {{ y = Neg(x) }}"), "m.onnx")
    np.save("all.npy", X)
    Path("each").mkdir()
    for index, x in enumerate(X):
        np.save(f"each/{index}.npy", np.float64(x))
    for data in ("all.npy", "each"):
        assert qopt_main("run", "m.onnx", "--data", data, "-o", "out.npz").status == 0
        np.testing.assert_array_equal(np.load("out.npz")["y"], -X[:, None], strict=True)


def test_repeats_never_enter_a_result(qopt_main):
    onnx.save(model("(float[2,3] x) => (float[1,1] y) { y = ReduceSum(x) }"), "m.onnx")
    np.save("odd.npy", X)
    assert qopt_main("run", "m.onnx", "--data", "odd.npy").is_refusal("'y'", "batches of 2")
    np.save("even.npy", X[:4])
    assert qopt_main("run", "m.onnx", "--data", "even.npy", "-o", "out.npz").status == 0
    assert np.load("out.npz")["y"].ravel().tolist() == [-27, 9]


def test_nan_is_named(qopt_main):
    qopt.save(dense(), "m.onnx")
    np.save("nan.npy", np.where(X == 3, np.nan, X))
    for command in ("run", "check", "compare m.onnx", "quantize -o q.onnx"):
        outcome = qopt_main(*command.split(), "m.onnx", "--data", "nan.npy")
        assert outcome.is_refusal("nan.npy, sample 3", "'x' holds NaN")
    outcome = qopt_main("run", "m.onnx", "--input", "1x3xf32=nan")
    assert outcome.status == 0 and "'x' holds NaN" in outcome.err


def test_compare_blames_no_layer_for_the_float_model():
    quantized = qopt.quantize(dense(), X, quiet=True)
    with pytest.raises(qopt.Error, match="sample 1: the float model's output 'y' holds NaN"):
        qopt.compare(dense(), quantized, np.array([X[0], [np.inf, -np.inf, 0]]), quiet=True)


def test_blank_calibration_data_is_refused():
    for blank in (0 * X, 0 * X + 0.5):
        with pytest.raises(qopt.Error, match="nothing varies"):
            qopt.quantize(dense(), blank, quiet=True)
    for varied in (X[:1], 0 * X + X[:, :1]):
        assert "QuantizeLinear" in str(qopt.quantize(dense(), varied, quiet=True))
    weights = "<float[1,3,1,1] w = {1, 2, 3}>"
    conv = model(f"(float[N,3,2,2] x) => (float[N,1,2,2] y) {weights} {{ y = Conv(x, w) }}")
    black = (np.zeros((4, 3, 2, 2)) - np.reshape([0.485, 0.456, 0.406], (3, 1, 1))) / 0.22
    with pytest.raises(qopt.Error, match="nothing varies"):
        qopt.quantize(qopt.load(conv), black, quiet=True)


@pytest.mark.parametrize(
    "flags", ["--data d.npz", "--input d.npy", "--input d.pb", "--input d.bin"]
)
def test_a_git_lfs_pointer_as_data(flags, qopt_main):
    qopt.save(dense(), "m.onnx")
    Path(name := flags.split()[1]).write_text("version https://git-lfs.github.com/spec/v1\nsize\n")
    assert qopt_main("run", "m.onnx", *flags.split()).is_refusal(name, "Git LFS pointer")


def test_openvino_files_are_named(qopt_main):
    Path("m.xml").write_text('<?xml version="1.0"?>\n<net name="m" version="11"></net>')
    Path("m.bin").write_bytes(X.tobytes())
    for name in ("m.xml", "m.bin"):
        assert qopt_main("lint", name).is_refusal(name, "OpenVINO")


def test_no_sizes_are_sought_for_an_op_that_nobody_runs(qopt_main):
    onnx.save(model("(float[N,3] x) => (float[N,3] y) { y = vendor.Own(x) }"), "m.onnx")
    outcome = qopt_main("run", "m.onnx")
    assert outcome.is_refusal("Own") and "--input" not in outcome.err


def loop(count, body="w = Neg(v) d = Identity(c)", condition=""):
    signature = "(int64 i, bool c, float[N] v) => (bool d, float[N] w)"
    return f"""n = Constant<value = int64 {{{count}}}>() t = Constant<value = bool {{1}}>()
        y = Loop(n, {condition or '""'}, x) <body = b {signature} {{ {body} }}>"""


INNER = """m = Constant<value = int64 {1000}>() d = Identity(c)
    w = Loop(m, "", v) <body = b (int64 j, bool e, float[N] p) => (bool f, float[N] q) {
        q = Neg(p) f = Identity(e) }>"""


@pytest.mark.parametrize("nodes", [loop(10**9), loop(10**9, condition="t"), loop(1000, INNER)])
def test_a_known_count_past_the_limit_never_starts(nodes, qopt_main, monkeypatch):
    onnx.save(model(f"(float[N] x) => (float[N] y) {{ {nodes} }}"), "m.onnx")
    monkeypatch.setattr(ArrayControl, "call", lambda *_: pytest.fail("the body ran"))
    outcome = qopt_main("run", "m.onnx")
    assert outcome.is_refusal("100,000 iterations") and "--input" not in outcome.err


def test_a_condition_may_end_a_loop_with_a_large_count():
    nodes = loop(10**9, "w = Add(v, v) k = Constant<value = int64 {2}>() d = Less(i, k)", "t")
    module = qopt.load(model(f"(float[N] x) => (float[N] y) {{ {nodes} }}"))
    assert qopt.run(module, [[1.0]])["y"].tolist() == [8]
