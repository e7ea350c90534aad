"""One fused node as a model, compared with onnxruntime."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import qopt

_STANDARD = ("LSTM", "GRU", "RNN", "SimplifiedLayerNormalization")


class Input:
    """An operand that the run gives. The sizes of the `dynamic` axes are not in the model."""

    def __init__(self, values, *dynamic):
        self.values, self.dynamic = np.asarray(values), dynamic


class Seeded:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __call__(self, *shape):
        return self.random.normal(0, 0.7, shape).astype(np.float32)

    def codes(self, dtype, *shape):
        # Seven bits, so that no processor's sums of pairs saturate.
        low = -64 if dtype == np.int8 else 0
        return self.random.integers(low, low + 128, shape).astype(dtype)

    def scales(self, *shape):
        return self.random.uniform(0.004, 0.012, shape).astype(np.float32)


def fused(op, operands, outputs="y", domain=None, opset=21, **attributes):
    """The model and its inputs. A letter of `outputs` names a result; `u` is unused, `-` absent."""
    if domain is None:
        domain = "" if op in _STANDARD else "com.microsoft"
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    results = [name.strip("-") for name in outputs]
    node = helper.make_node(op, names, results, "fused", domain=domain, **attributes)
    graph, inputs = helper.make_graph([node], "main", [], []), {}
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Input):
            inputs[name] = values = operand.values
            dims = [None if i in operand.dynamic else n for i, n in enumerate(values.shape)]
            dtype = helper.np_dtype_to_tensor_dtype(values.dtype)
            graph.input.append(helper.make_tensor_value_info(name, dtype, dims))
        elif operand is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
    for name in outputs.replace("-", "").replace("u", ""):
        graph.output.add().name = name
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs


def peer_outputs(onnxruntime, model, inputs):
    if model.graph.output[-1].name == "s":  # onnxruntime infers no type for attention's scores.
        model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_close(found, expected, tolerance=1e-5):
    for (name, ours), theirs in zip(found.items(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name, strict=True)


def assert_agrees(onnxruntime, model, inputs):
    found = qopt.Interpreter(qopt.load(model), engine="numpy").run(inputs)
    assert_close(found, peer_outputs(onnxruntime, model, inputs))


def assert_lowers(onnxruntime, model, inputs, products, float_products=0):
    """The integer products reach `qint`, give onnxruntime's values, and pass both checks."""
    module = qopt.load(model)
    lowered = qopt.lower(module)
    names = [op.name for op in lowered.walk()]
    assert names.count("qint.matmul") == products
    assert sum("MatMul" in name for name in names) == float_products
    assert_close(qopt.run(lowered, inputs), peer_outputs(onnxruntime, model, inputs))
    assert qopt.check(module, inputs).verdict in ("exact", "rounding")
    assert qopt.check(module, inputs, against="onnxruntime").verdict in ("exact", "rounding")
