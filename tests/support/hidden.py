"""A peer in this process that hides a target, and may have a formula planted in it."""

import numpy as np
import onnx

import qopt
from qopt.analysis.judging.verdicts import Failed
from qopt.peers import TIME_LIMIT
from qopt.peers.peer import Peer


class Hidden(Peer):
    """`plant(op_type, result, unlowered)` may change each output of a model of single layers.

    `refuses(node)` says which nodes it does not take.
    """

    def __init__(self, target, plant=None, refuses=lambda node: False):
        super().__init__("hidden", [], TIME_LIMIT)
        self._target, self._plant, self._refuses, self.runs = target, plant, refuses, 0

    def run(self, model, inputs, disabled=()):
        self.runs += 1
        proto = onnx.load_from_string(model.data)
        if any(map(self._refuses, proto.graph.node)):
            raise Failed("unsupported node")
        module = qopt.load(proto)
        try:
            results = qopt.Interpreter(qopt.lower(module, self._target), "numpy").run(inputs)
        except qopt.Error as error:
            raise Failed(str(error)) from None
        if not self._plant:
            return results
        makers = {node.output[0]: node for node in proto.graph.node}
        unlowered = qopt.Interpreter(module, "numpy").run(inputs)
        for name, result in results.items():
            layer = makers.get(makers[name].input[0], makers[name])
            results[name] = np.asarray(self._plant(layer.op_type, result, unlowered[name]))
        return results


def in_float(*op_types):
    """These ops are computed as the model spells them, in float32, which no formula does."""
    return lambda op_type, result, unlowered: unlowered if op_type in op_types else result
