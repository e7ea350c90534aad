"""Faults that edit an ONNX graph at a named node.

As a script, it is a runtime with one such fault: `planting.py KIND NODE MODEL INPUTS OUTPUTS`.
"""

import sys
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

KINDS = {}
WEIGHTED = ("Conv", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits")
FLOAT_RESULTS = ("Conv", "Gemm", "MatMul", "MatMulNBits", "Softmax", "LayerNormalization")


class Unsuited(Exception):
    """The fault cannot be planted at this node."""


def require(condition):
    if not condition:
        raise Unsuited


def graphs(graph):
    """The graph and the bodies within it, each after the one that holds it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def all_nodes(model):
    return [node for graph in graphs(model.graph) for node in graph.node]


def remove_unread(graph):
    """Gives the names that the rest of the graph reads."""
    live = {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if live.isdisjoint(node.output):
            del graph.node[index]
            continue
        live.update(node.input, *(remove_unread(a.g) for a in node.attribute if a.HasField("g")))
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in live]:
        graph.initializer.remove(tensor)
    del graph.value_info[:]
    return live


class Site:
    """A node in a copy of a model. Whatever it shares with other nodes is copied before an edit."""

    def __init__(self, model, name):
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        every, nodes = list(graphs(self.model.graph)), all_nodes(self.model)
        self.node = next((node for node in nodes if node.name == name), None)
        require(self.node is not None)
        self.graph = next(graph for graph in every if self.node in graph.node)
        self.nodes = list(self.graph.node)
        self.producers = {value: node for node in nodes for value in node.output}
        self.constants = {tensor.name: tensor for graph in every for tensor in graph.initializer}
        self.constants |= {
            node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"
        }

    def constant(self, array):
        name = f"planted.{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(np.asarray(array), name)
        self.model.graph.initializer.append(self.constants[name])
        return name

    def array(self, node, index):
        require(index < len(node.input) and node.input[index] in self.constants)
        return numpy_helper.to_array(self.constants[node.input[index]])

    def change(self, node, index, edit):
        array = self.array(node, index)
        node.input[index] = self.constant(np.asarray(edit(array)).astype(array.dtype))

    def before(self, node, op, *inputs, **attributes):
        """Put a new node before `node`."""
        name = f"planted.{op}.{len(self.nodes)}"
        new = helper.make_node(op, inputs, [name], name, **attributes)
        self.nodes.insert(self.nodes.index(node), new)
        return new

    def dequantize(self, index):
        """The node's own copy of the DequantizeLinear that gives an operand."""
        shared = self.producers.get(self.node.input[index])
        require(shared is not None and shared.op_type == "DequantizeLinear")
        own = self.before(self.node, shared.op_type, *shared.input)
        own.attribute.extend(shared.attribute)
        self.node.input[index] = own.output[0]
        return own

    def change_weights(self, edit):
        is_stored = self.node.input[1] in self.constants
        self.change(*((self.node, 1) if is_stored else (self.dequantize(1), 0)), edit)

    def read_through(self, op, *others):
        """Make the node read its first operand through `op`.

        After the node, the op would leave its right value in the file, and belong to no one layer.
        """
        self.node.input[0] = self.before(self.node, op, self.node.input[0], *others).output[0]

    def scale_operand(self, factor):
        like = self.before(self.node, "CastLike", self.constant(factor), self.node.input[0])
        self.read_through("Mul", like.output[0])

    def drop(self):
        node = self.node
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))

    def is_constant(self, value):
        node = self.producers.get(value)
        if value in self.constants:
            return True
        return node is not None and all(map(self.is_constant, node.input))

    def finished(self):
        """The model, without the nodes and constants that the edit left unread."""
        del self.graph.node[:]
        self.graph.node.extend(self.nodes)
        remove_unread(self.model.graph)
        return self.model


def set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def kind(*op_types):
    def register(edit):
        KINDS[edit.__name__] = op_types, edit
        return edit

    return register


@kind("Conv", "Gemm", "MatMul", "MatMulNBits", "Mul")
def wrong_scale(site, factor=1.25):
    if site.node.op_type == "MatMulNBits":
        place = site.node, 2
    elif site.node.op_type == "Mul" and site.node.input[1] in site.constants:
        place = site.node, 1
    else:
        place = site.dequantize(1), 1
    site.change(*place, lambda scale: scale * factor)


@kind("Conv", "Gemm", "MatMul", "MatMulNBits", "Mul")
def slightly_wrong_scale(site):
    wrong_scale(site, 1.05)


@kind("QuantizeLinear")
def wrong_output_scale(site):
    site.change(site.node, 1, lambda scale: scale * 1.25)


@kind("Conv", "Gemm", "MatMul", "MatMulInteger", "Add")
def wrong_zero_point(site):
    place = (site.node, 3) if site.node.op_type == "MatMulInteger" else (site.dequantize(0), 2)
    site.change(*place, lambda zero: np.where(zero > 8, zero - 8, zero + 8))


@kind("Conv")
def scale_on_the_wrong_axis(site):
    weights = site.dequantize(1)
    require(site.array(weights, 0).shape[1] == site.array(weights, 1).size)
    set_attribute(weights, "axis", 1)


@kind("Softmax")
def softmax_on_the_wrong_axis(site):
    set_attribute(site.node, "axis", -2)


@kind(*WEIGHTED)
def swapped_channels(site):
    axis = -1 if site.node.op_type in ("MatMul", "MatMulInteger") else 0
    site.change_weights(lambda w: w.take([1, 0, *range(2, w.shape[axis])], axis))


@kind(*WEIGHTED)
def negated_weights(site):
    site.change_weights(lambda w: ~w if w.dtype == np.uint8 else -w)


@kind(*WEIGHTED, "LayerNormalization")
def shifted_weights(site):
    site.change_weights(lambda w: np.roll(w, 1))


@kind("Conv", "MatMul", "MatMulInteger")
def transposed_weights(site):
    def transpose(w):
        require(w.shape[-1] == w.shape[-2])
        return w.swapaxes(-1, -2)

    site.change_weights(transpose)


@kind("Conv", "Gemm", "LayerNormalization", "Add")
def dropped_bias(site):
    if site.node.op_type == "Add":
        require(site.is_constant(site.node.input[1]))
        site.drop()
    else:
        del site.node.input[2:]


@kind("Relu", "Gelu", "Tanh")
def dropped_activation(site):
    site.drop()


@kind("Softmax")
def dropped_softmax(site):
    site.drop()


@kind("LayerNormalization")
def dropped_normalization(site):
    site.drop()


@kind("Add")
def dropped_residual(site):
    require(site.node.name.endswith("residual"))
    site.drop()


@kind("Add")
def miswired_operand(site):
    """The shortcut comes from the block before."""
    adds = [node for node in site.nodes if node.name.endswith("residual")]
    require(site.node in adds[1:])
    site.node.input[1] = adds[adds.index(site.node) - 1].input[1]


@kind("MatMul")
def swapped_operands(site):
    require(not site.is_constant(site.node.input[1]))
    site.node.input.reverse()


@kind("LayerNormalization")
def wrong_epsilon(site):
    set_attribute(site.node, "epsilon", 0.25)


@kind("Conv")
def wrong_padding(site):
    set_attribute(site.node, "pads", [2, 2, 0, 0])


@kind(*FLOAT_RESULTS)
def not_a_number(site):
    site.scale_operand(np.float32("nan"))


@kind(*FLOAT_RESULTS)
def zeros(site):
    site.scale_operand(np.float32(0))
    if site.node.op_type in ("Softmax", "LayerNormalization"):
        site.drop()
    elif site.node.op_type in ("Conv", "Gemm"):
        del site.node.input[2:]


@kind(*FLOAT_RESULTS, "MatMulInteger")
def first_sample_copied(site):
    shape = site.before(site.node, "Shape", site.node.input[0])
    site.read_through("Gather", site.constant([0]))
    site.read_through("Expand", shape.output[0])


@kind("QuantizeLinear")
def truncating_quantize(site):
    node = site.node
    steps = site.before(node, "Div", *node.input[:2])
    whole = site.before(node, "Floor", steps.output[0])
    node.input[0] = site.before(node, "Mul", whole.output[0], node.input[1]).output[0]


@kind("Conv", "Gemm", "MatMulInteger")
def uint8_read_as_signed(site):
    node = site.node
    if node.op_type != "MatMulInteger":
        node = site.dequantize(0)
        require(site.array(node, 2).dtype == np.uint8)
    for index in (0, 2):
        node.input[index] = site.before(
            node, "Cast", node.input[index], to=TensorProto.INT8
        ).output[0]


def plant(model, kind, name):
    """A copy of the model with that kind of fault at the node. Raises `Unsuited`."""
    op_types, edit = KINDS[kind]
    site = Site(model, name)
    require(site.node.op_type in op_types)
    edit(site)
    return site.finished()


def planted(kind, name, model):
    """As `plant`, for a model that may be cut off before the node."""
    with suppress(Unsuited):
        return plant(model, kind, name)
    return model


def unoptimized(model):
    """A function from inputs to outputs, in onnxruntime with each node as it stands."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in model.graph.output]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def main(kind, name, model_path, inputs_path, outputs_path):
    run = unoptimized(planted(kind, name, onnx.load(model_path)))
    np.savez(outputs_path, **run(dict(np.load(inputs_path))))


if __name__ == "__main__":
    main(*sys.argv[1:])
