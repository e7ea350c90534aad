"""PyTorch's files load without running their code. What is planted only makes a marker."""

import dataclasses
import io
import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

import qopt
from qopt.dialects.metadata import metadata_of
from qopt.dialects.program import entry, input_ports

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
X = np.float32([[1, 2], [3, 4], [5, 6]])
GRAPH, WEIGHTS = "m/models/model.json", "m/data/weights/"
MARK = "__import__('os').mkdir('marker')"


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([[9.0, 1, 0], [9, 1, 2]])[:, 1:].T)
        self.shift = torch.tensor([10.0, 20])

    def forward(self, x, *, factor):
        return Output((x @ self.weight + self.shift).reshape(2 * x.shape[0]) * factor)


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture(scope="module")
def exported():
    torch.export.register_dataclass(Output, serialized_type_name="library.Output")
    dynamic = {"x": {0: torch.export.Dim("batch")}, "factor": None}
    program = torch.export.export(
        Model(), (torch.tensor(X),), {"factor": 2}, dynamic_shapes=dynamic
    )
    torch.export.save(program, stream := io.BytesIO(), extra_files={"names": "cat dog"})
    archive = zipfile.ZipFile(stream)
    return {"m/" + name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def members(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield dict(exported)
    assert not os.path.exists("marker")


def load(members):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return qopt.load("m.pt2")


def assert_is_right(module):
    assert [(port.name, port.shape) for port in input_ports(entry(module))] == [("x", (None, 2))]
    assert qopt.run(module, [X[:2]])["result0"].tolist() == [22, 50, 26, 62]


def replace(members, name, old, new):
    assert old.encode() in members[name]
    members[name] = members[name].replace(old.encode(), new.encode())


def older(members, version, weights):
    weights, constants = saved(weights), saved({"shift": Model().shift})
    if version == "2.8":
        return members | {f"{WEIGHTS}model.pt": weights, "m/data/constants/model.pt": constants}
    return {
        "serialized_exported_program.json": members[GRAPH],
        "serialized_state_dict.pt": weights,
        "serialized_constants.pt": constants,
        "serialized_example_inputs.pt": saved((Marker(),)),
    }


def test_what_the_graph_does_not_need_is_never_opened(members, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(MARK)
    monkeypatch.syspath_prepend(tmp_path)
    members["m/data/sample_inputs/model.pt"] = saved((Marker(),))
    program = json.loads(members[GRAPH])
    program["guards_code"] = [MARK]
    signature = program["graph_module"]["module_call_graph"][0]["signature"]
    context = json.dumps([{"__enum__": True, "fqn": "planted:Kind", "name": "A"}])
    signature["in_spec"] = json.dumps(
        [1, {"type": "builtins.dict", "context": context, "children_spec": []}]
    )
    signature["out_spec"] = signature["out_spec"].replace("library.Output", "absent.Output")
    module = load(members | {GRAPH: json.dumps(program)})
    assert_is_right(module)
    assert "planted" not in sys.modules
    assert metadata_of(module).props == {"names": "cat dog"}


@pytest.mark.parametrize("version", ["2.7", "2.8"])
def test_older_layouts(members, version):
    assert_is_right(load(older(members, version, {"weight": Model().weight})))
    with pytest.raises(qopt.Error, match=r"m\.pt2: .* more than weights.*from_torch"):
        load(older(members, version, {"weight": Marker()}))


def test_a_pickled_weight(members):
    replace(
        members, f"{WEIGHTS}model_weights_config.json", '"use_pickle": false', '"use_pickle": true'
    )
    assert_is_right(load(members | {f"{WEIGHTS}weight_0": saved(Model().weight)}))
    with pytest.raises(qopt.Error, match="more than weights"):
        load(members | {f"{WEIGHTS}weight_0": saved(Marker())})


def test_a_pickled_object(members):
    entry = {
        "path_name": "opaque_obj_0",
        "is_param": False,
        "use_pickle": True,
        "tensor_meta": None,
    }
    members["m/data/constants/model_constants_config.json"] = json.dumps({"config": {"a": entry}})
    with pytest.raises(qopt.Error, match="'a' is an object"):
        load(members | {"m/data/constants/opaque_obj_0": pickle.dumps(Marker())})


def test_weights_without_values_are_not_zeros(members):
    with pytest.raises(qopt.Error, match="without its values"):
        load(members | {f"{WEIGHTS}weight_0": b""})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"expr_str": "', f'"expr_str": "{MARK} or ', "no arithmetic"),
        ('"expr_str": "', f'"expr_str": "Max(1, \\"{MARK}\\") + ', "no arithmetic"),
        ('"name": "x"', f'"name": "x={MARK}"', "no plain name"),
        ('"parameter_name": "weight', f'"parameter_name": "a\\", {MARK}, \\"', "no plain name"),
        ("torch.ops.aten.matmul.default", "torch.os.mkdir", "unsupported op"),
        ("aten.matmul", "aten.from_file", "unsupported op"),
    ],
)
def test_text_that_would_be_run(members, old, new, cause):
    replace(members, GRAPH, old, new)
    with pytest.raises(qopt.Error, match=cause):
        load(members)


def test_compiled_code_is_not_loaded(members):
    with pytest.raises(qopt.Error, match="AOTInductor"):
        load({"m/data/aotinductor/model/model.so": b""})


class SavesOnLoading(torch.nn.Module):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self):
        return self.training

    @torch.jit.export
    def __setstate__(self, state: bool):
        self.training = state
        torch.save(torch.ones(1), "marker")


class MapsAFile(torch.nn.Module):
    def forward(self, x):
        return x + torch.from_file("marker", True, 1)


@pytest.mark.parametrize("kind", [SavesOnLoading, MapsAFile])
def test_torchscript_opens_no_file(members, kind):
    torch.jit.save(torch.jit.script(kind()), "m.pt")
    with pytest.raises(qopt.Error, match=r"m\.pt: its TorchScript calls.*torch\.jit\.load"):
        qopt.load("m.pt")


def test_float64_samples_suit_torchscript(tmp_path):
    from qopt.formats import load_file

    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 1)), tmp_path / "m.pt")
    module = load_file(tmp_path / "m.pt", lambda names: {names[0]: np.float64(X)})
    assert input_ports(entry(module))[0].dtype == np.float32


def test_a_rare_branch_is_not_traced_away():
    class Rare(torch.nn.Module):
        def forward(self, x):
            real = x.dequantize()
            return -real if real.max() > 1000 else real

    codes = torch.quantize_per_tensor(torch.tensor(X), 10.0, 0, torch.quint8)
    with pytest.raises(qopt.Error, match="branches on a tensor's values"):
        qopt.from_torch(Rare(), (codes,))
