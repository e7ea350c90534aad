"""Run a .tflite file in LiteRT without XNNPACK, as a peer of `qopt check`:

    qopt check model.tflite --against-command 'python examples/run_litert.py'

Arrays are named by their tensors' indices. docs/peers.md gives the contract.
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

model, inputs, outputs = sys.argv[1:]
resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
interpreter = Interpreter(model, experimental_op_resolver_type=resolver)
interpreter.allocate_tensors()
for index, array in np.load(inputs).items():
    interpreter.set_tensor(int(index), array)
interpreter.invoke()
indices = [port["index"] for port in interpreter.get_output_details()]
np.savez(outputs, **{str(index): interpreter.get_tensor(index) for index in indices})
