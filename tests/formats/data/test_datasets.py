"""Every kind of source gives the same samples, one at a time."""

import tracemalloc

import numpy as np
import onnx.parser
import pytest

import qopt
from qopt.dialects.program import entry
from qopt.formats.data.datasets import sample_count, samples

X = np.arange(15, dtype=np.float32).reshape(5, 3)


def function(inputs="float[N,3] x"):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float y) {{ y = Relu(x) }}'
    return entry(qopt.load(onnx.parser.parse_model(text)))


def read(source, inputs="float[N,3] x"):
    graph = function(inputs)
    found = [[sample[a].tolist() for a in graph.args] for _, sample in samples(source, graph)]
    assert sample_count(source, graph) in (None, len(found))
    return found


@pytest.mark.parametrize("array", [X, X[:, None], np.asfortranarray(X), X.astype(">f4")])
def test_files(array, tmp_path):
    np.savez(tmp_path / "named.npz", labels=np.arange(5), x=array)
    np.savez_compressed(tmp_path / "other.npz", images=array)
    np.save(tmp_path / "bare.npy", array)
    for path in tmp_path.iterdir():
        assert read(path) == [[[row]] for row in X.tolist()]
    assert sample_count(tmp_path, function()) == 15


@pytest.mark.parametrize(
    "source",
    [X, {"x": X}, list(X), [(x[None],) for x in X], [{"x": [x]} for x in X.tolist()], iter(X)],
)
def test_python_sources(source):
    assert read(source) == [[[row]] for row in X.tolist()]


@pytest.mark.parametrize(
    "source",
    [
        np.float64(X),
        np.float16(X),
        (X, np.arange(5)),
        {"images": X, "labels": np.arange(5)},
        [(x, 1) for x in X],
        [(x, "cat") for x in X],
        [[X[:2], np.arange(2)], [X[2:], np.arange(3)]],
        [({"x": x}, 1) for x in X],
        [((x,), 1) for x in X],
    ],
)
def test_labels_are_left_and_floats_converted(source):
    assert read(source, "float[1,3] x") == [[[row]] for row in X.tolist()]


def test_a_label_may_follow_several_inputs():
    wanted, inputs = [[[x], [x]] for x in X.tolist()], "float[N,3] x, float[N,3] m"
    assert read([(x, x, 1) for x in X], inputs) == wanted
    assert read([((x, x), 1) for x in X], inputs) == wanted


def test_a_file_may_hold_one_sample_without_the_batch_axis(tmp_path):
    for index, x in enumerate(X):
        np.save(tmp_path / f"{index}.npy", x)
    assert read(tmp_path) == [[[row]] for row in X.tolist()]
    assert read(tmp_path, "float[2,3] x") == [[[row, row]] for row in X.tolist()]


def test_a_file_that_changes_is_refused(tmp_path):
    np.save(path := tmp_path / "d.npy", X)
    found = samples(path, function())
    next(found)
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(qopt.Error, match=r"d\.npy.*(changed|has more)"):
        list(found)


def test_torch_data_set(peer_module):
    torch = peer_module("torch")
    pairs = torch.utils.data.TensorDataset(torch.tensor(X).double(), torch.arange(5))
    for source in (pairs, torch.utils.data.DataLoader(pairs, batch_size=2)):
        assert read(source, "float[1,3] x") == [[[row]] for row in X.tolist()]


def test_torch_loader(peer_module):
    torch = peer_module("torch")
    loader = torch.utils.data.DataLoader(torch.tensor(X, requires_grad=True), batch_size=2)
    assert read(loader, "float[1,3] x") == [[[row]] for row in X.tolist()]


def test_a_leftover_fills_its_batch(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, m=X[:, 0], t=np.float32(7))
    rows = [X[[0, 1, 2]], X[[3, 4, 3]]]
    found = read(tmp_path / "d.npz", "float[3,3] x, float[N] m, float t")
    assert found == [[x.tolist(), x[:, 0].tolist(), 7] for x in rows]


def test_a_folder_is_sorted_and_lengths_may_differ(tmp_path):
    np.savez(tmp_path / "b.npz", x=X[:1])
    np.savez(tmp_path / "a.npz", x=X[:2, :2])
    (tmp_path / "notes.txt").write_text("not data")
    assert read(tmp_path, "float[N,L] x") == [[[[0, 1]]], [[[3, 4]]], [[[0, 1, 2]]]]


def test_memory_does_not_grow_with_the_file(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((400, 25_000), np.float32))
    graph = function("float[N,L] x")
    tracemalloc.start()
    count = sum(1 for _ in samples(tmp_path / "d.npz", graph))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400 and peak < 4_000_000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no samples"),
        ({"x": X[:0], "m": X[:0, 0]}, "no samples"),
        ({"x": X}, "'m' is missing"),
        ({"x": X, "m": X[1:, 0]}, "5 for 'x', 4 for 'm'"),
        ({"x": X.T, "m": X[0]}, "shape"),
        ([(X, X[:, 0]), (np.uint8(X), X[:, 0])], "sample 1: .*must be float32, not uint8"),
        ({"x": np.float64(X) * 1e38, "m": X[:, 0]}, r"sample 1: .*'x' .* cannot hold 4e\+38"),
        ({"x": X, "m": np.where(X[:, 0] == 9, np.nan, 0)}, "sample 3: input 'm' holds NaN"),
        ([X], "sample 0: 1 arrays"),
        (None, "NoneType"),
        ("absent.npz", "absent.npz: cannot read"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(qopt.Error, match=message):
        read(source, "float[N,3] x, float[N] m")


def test_damaged_files(tmp_path):
    with pytest.raises(qopt.Error, match="no samples"):
        read(tmp_path)
    np.save(path := tmp_path / "d.npy", X)
    path.write_bytes(path.read_bytes()[:-14])
    with pytest.raises(qopt.Error, match=r"d\.npy, sample 3"):
        read(path)
