"""Importing the functions of torch-mlir's text, at the ONNX level or the torch level."""

from typing import Any, cast

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    ModuleOp,
    NoneType,
    StringAttr,
    TensorType,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...dialects.locations import blame
from ...dialects.program import Port, functions
from ...dialects.tensors import dtype_of, element_dtype, shape_of, tensor_type, to_array
from ...errors import Error
from ...numerics.arrays import check_size, compatible
from ..onnx.importer import Importer, Problems
from ..onnx.node import NEWEST_OPSET, Node, Result
from ..pytorch import text_ops
from ..pytorch.quantized import QuantizedTranslator, codes_of
from .torch_syntax import (
    CODE_TYPES,
    OPS,
    TYPES,
    CallOp,
    LiteralOp,
    NoneOp,
    OperatorOp,
    ScalarOp,
    TorchOp,
    ValueTensorType,
)

_ATTRIBUTE_PREFIX = "torch.onnx."


def register(context: Context) -> None:
    for op in OPS:
        context.load_op(op)
    for type in TYPES:
        context.load_attr_or_type(type)


def import_functions(module: ModuleOp) -> None:
    """Replace each function that is written in torch-mlir's terms."""
    problems = Problems()
    for function in functions(module):
        if len(function.regions) == len(function.body.blocks) == 1 and (
            any(isinstance(op, TorchOp) for op in function.body.ops)
            or any(isinstance(argument.type, ValueTensorType) for argument in function.args)
        ):
            with blame(function):
                Rewriter.replace_op(function, _Reader(function, problems).read())
    problems.refuse()


def _python(attribute: Attribute | None) -> Any:
    if isinstance(attribute, DenseIntOrFPElementsAttr):
        return to_array(cast(Attribute, attribute))
    if isinstance(attribute, ArrayAttr):
        return [_python(item) for item in cast(ArrayAttr[Attribute], attribute).data]
    if isinstance(attribute, IntegerAttr | FloatAttr):
        return to_array(cast(Attribute, attribute)).item()
    return attribute.data if isinstance(attribute, StringAttr) else f"<{attribute}>"


def _declared(value: SSAValue) -> Result:
    if not isinstance(value.type, ValueTensorType):
        return Result(used=bool(value.uses))
    tensor: Any = value.type.tensor
    shape = shape_of(tensor) if isinstance(value.type.tensor, TensorType) else None
    if (element := tensor.element_type).name in CODE_TYPES:
        dtype = np.dtype(CODE_TYPES[element.name])
    else:
        dtype = None if element == NoneType() else element_dtype(element)
    return Result(shape, dtype, used=bool(value.uses))


class _Reader:
    def __init__(self, function: FuncOp, problems: Problems) -> None:
        self.function, self.problems, self.importer = function, problems, Importer(problems)
        self.values: dict[SSAValue, Any] = {}
        """Tensors are SSA values or `Quantized`, and the rest are Python values."""
        self.translator = QuantizedTranslator(self.importer)
        opset = _python(function.attributes.get("torch.onnx_meta.opset_version"))
        self.opset = opset if isinstance(opset, int) and opset > 0 else NEWEST_OPSET

    def read(self) -> FuncOp:
        function = self.function
        name, returned = function.properties.get("sym_name"), function.body.block.last_op
        if not isinstance(name, StringAttr) or returned is None or returned.name != "func.return":
            raise Error("a function has a name, and ends with a return")
        for index, argument in enumerate(function.args):
            with self.problems.collect(f"argument {index}", function.location):
                self._read_argument(argument)
        for op in list(function.body.ops)[:-1]:
            self._read_op(op)
        inputs = [Port(f"arg{i}", value) for i, value in enumerate(self.importer.body.args)]
        outputs = [codes_of(self._value(operand)) for operand in returned.operands]
        if not all(isinstance(value, SSAValue) for value in outputs):
            raise Error("a function can return only tensors")
        ports = [Port(f"result{i}", value) for i, value in enumerate(outputs)]
        return self.importer.finish(name.data, inputs, ports, function.location)

    def _value(self, old: SSAValue) -> Any:
        return self.values.get(old, self.importer.unknown)

    def _define(self, old: SSAValue, new: SSAValue) -> None:
        self.values[old], new.name_hint = new, old.name_hint

    def _read_argument(self, argument: SSAValue) -> None:
        declared = _declared(argument)
        if declared.shape is None or declared.dtype is None:
            raise Error(f"a vtensor of known rank and element type is needed, not {argument.type}")
        if cast(Any, argument.type).tensor.element_type.name in CODE_TYPES:
            raise Error(f"{argument.type} has no scale; pass its integer codes")
        check_size(declared.shape, declared.dtype)
        type = tensor_type(declared.shape, declared.dtype)
        self._define(argument, self.importer.add_argument(type))

    def _read_op(self, op: Operation) -> None:
        what = str(_python(op.operator)) if isinstance(op, OperatorOp) else op.name
        if isinstance(op, NoneOp):
            self.values |= dict.fromkeys(op.results)
        elif isinstance(op, LiteralOp):
            self._read_node(op, "Constant", op.properties)
        elif isinstance(op, OperatorOp) and what.startswith("onnx.") and not op.regions:
            self._read_node(op, what.removeprefix("onnx."), op.attributes)
        elif isinstance(op, ScalarOp):
            value = _python(op.properties.get("value", op.attributes.get("value")))
            self.values |= dict.fromkeys(op.results, bool(value) if "bool" in what else value)
        elif (
            isinstance(op, CallOp | OperatorOp)
            and not op.regions
            and text_ops.is_known(what.removeprefix("torch."))
        ):
            with self.problems.collect(what, op.location):
                self._read_call(op, what.removeprefix("torch."))
        else:
            self.problems.add(what, op.location)

    def _read_call(self, op: Operation, name: str) -> None:
        operands = [self._value(operand) for operand in op.operands]
        if any(operand is self.importer.unknown for operand in operands):
            return
        self.translator.location = op.location
        if (found := text_ops.call(self.translator, name, operands)) is self.importer.unknown:
            return
        results = [found] if len(op.results) == 1 and name != "prim.ListUnpack" else found
        if not isinstance(results, list | tuple) or len(cast(Any, results)) != len(op.results):
            raise Error(f"{len(op.results)} results are not supported")
        for old, new in zip(op.results, cast(list[Any], results), strict=True):
            codes = codes_of(new)
            if isinstance(codes, SSAValue) and not _agrees(_declared(old), cast(SSAValue, codes)):
                raise Error(f"the result is {cast(SSAValue, codes).type}, not {old.type}")
            self.values[old] = new

    def _read_node(self, op: Operation, op_type: str, entries: dict[str, Attribute]) -> None:
        with self.problems.collect(f"onnx.{op_type}", op.location):
            operands: list[Any] = [self._value(operand) for operand in op.operands]
            if not all(value is None or isinstance(value, SSAValue) for value in operands):
                raise Error("its operands must be tensors")
            attributes = {k.removeprefix(_ATTRIBUTE_PREFIX): _python(v) for k, v in entries.items()}
            if len(attributes) != len(entries):
                raise Error("an attribute is given twice")
            declared = [_declared(result) for result in op.results]
            node = Node(op_type, operands, attributes, op.location, declared, None, self.opset)
            for old, claim, new in zip(op.results, declared, self.importer.add(node), strict=True):
                if new is not self.importer.unknown and not _agrees(claim, new):
                    raise Error(f"the result is {new.type}, not {old.type}")
                self._define(old, new)


def _agrees(claim: Result, value: SSAValue) -> bool:
    return (claim.dtype is None or claim.dtype == dtype_of(value)) and (
        claim.shape is None or compatible(claim.shape, shape_of(value))
    )
