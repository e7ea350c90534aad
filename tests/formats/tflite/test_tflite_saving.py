"""What a .tflite file holds survives its conversion, and the trip to a peer."""

import base64
import io
import zipfile

import numpy as np
import onnx
import pytest

pytest.importorskip("ai_edge_litert")

import qopt
from qopt.formats.tflite.file import read_subgraph
from qopt.formats.tflite.graph import with_outputs
from support.tflite import File, load, run_litert, schema
from support.tflite_cases import build


@pytest.mark.parametrize("suffix", ["onnx", "mlir"])
def test_a_64_bit_bias_keeps_its_kernel(suffix, tmp_path):
    data, inputs = build("CONV_2D-7")
    assert read_subgraph(data).operators[0].inputs[2].dtype == np.int64
    qopt.save(load(data), path := tmp_path / f"model.{suffix}")
    lowered = qopt.lower(qopt.load(path), "tflite")
    assert "2x4x3x3xsi64" in str(lowered)  # The sums.
    (ours,) = qopt.run(lowered, inputs).values()
    np.testing.assert_array_equal(ours, run_litert(data, inputs)[0])


def with_labels(labels):
    f = File()
    f.model.description = "Tells cats from dogs"
    for name, content in (("TFLITE_METADATA", b"\xff\x00"), ("min_runtime_version", b"1.5.0")):
        f.model.metadata = [*(f.model.metadata or ()), schema.MetadataT(name, len(f.model.buffers))]
        f.model.buffers.append(schema.BufferT(data=list(content)))
    file = io.BytesIO(f.finish(f.op("NEG", [f.input((2,))], f.tensor((2,)))))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", labels)
    return file.getvalue()


def test_the_description_the_metadata_and_attached_labels_reach_onnx(tmp_path):
    qopt.save(load(with_labels("cat\nKöter\n")), tmp_path / "model.mlir")
    qopt.save(qopt.load(tmp_path / "model.mlir"), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    assert model.doc_string == "Tells cats from dogs"
    assert {entry.key: entry.value for entry in model.metadata_props} == {
        "TFLITE_METADATA.base64": base64.b64encode(b"\xff\x00").decode(),
        "labels.txt": "cat\nKöter\n",
    }


def test_damaged_labels_are_named():
    with pytest.raises(qopt.Error, match=r"^model.tflite: the files attached to it are damaged"):
        load(with_labels("cat\ndog\n").replace(b"cat\ndog", b"cat\ncow"))


def test_data_behind_the_flatbuffer_moves_with_it():
    f = File()
    w = f.constant(terms := np.float32([10, 20]))
    f.model.buffers[-1] = schema.BufferT(offset=2048, size=terms.nbytes)
    total = f.op("ADD", [f.input((2,)), w], f.tensor((2,)), "Add")
    y = f.op("NEG", [total], f.tensor((2,)))
    data = with_outputs(f.finish(y).ljust(2048, b"\0") + terms.tobytes(), [total])
    assert [x.tolist() for x in run_litert(data, [np.float32([1, 2])])] == [[-11, -22], [11, 22]]

    y = f.op("Mine", [y], f.tensor((2,)))
    vars(f.graph.operators[-1]).update(largeCustomOptionsOffset=2056, largeCustomOptionsSize=4)
    data = with_outputs(f.finish(y).ljust(2048, b"\0") + terms.tobytes() + b"mine", [total])
    assert read_subgraph(data).operators[-1].options == b"mine"
