"""Sequences and optionals. They live inside a model, and are neither its inputs nor its outputs."""

from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, var_operand_def

from ...errors import Error
from ...numerics.arrays import DType, normalize_axis
from ..base import Op, define
from ..containers import Container, OptionalType, SequenceType
from ..properties import flag_prop, int_prop
from ..tensors import ANY, INDICES, VALUES, dtype_of, element_dtype, shape_of, tensor_type


def joined(first: Attribute, second: Attribute) -> Attribute:
    """The narrowest type that holds the values of both."""
    if first == second:
        return first
    if isinstance(first, Container) and type(first) is type(second):
        assert isinstance(second, Container)
        if _is_empty(first.element) or _is_empty(second.element):
            if element_of(first) == element_of(second):
                return second if _is_empty(first.element) else first
        else:
            return type(first)(joined(first.element, second.element))
    elif not isinstance(first, Container) and not isinstance(second, Container):
        a, b = shape_of(first), shape_of(second)
        if dtype_of(first) == dtype_of(second) and len(a) == len(b):
            sizes = (x if x == y else None for x, y in zip(a, b, strict=True))
            return tensor_type(sizes, dtype_of(first))
    raise Error(f"one value cannot be both {first} and {second}")


def _is_empty(element: Attribute) -> bool:
    return not isinstance(element, Container) and element.name != TensorType.name


def element_of(type: Attribute) -> DType:
    """The element type of the tensors in it."""
    if isinstance(type, Container):
        return element_of(type.element)
    return element_dtype(type) if _is_empty(type) else dtype_of(type)


def _held(value: SSAValue, kind: type[Container]) -> Attribute | None:
    """The type of what it holds, or `None` if it is known to be empty."""
    if not isinstance(value.type, kind):
        raise Error(f"expected an !{kind.name}, but found {value.type}")
    return None if _is_empty(value.type.element) else value.type.element


class ContainerOp(Op):
    GIVES_CONTAINERS: ClassVar[bool] = True

    def infer_type(self) -> Attribute | None:
        """`None` where the operands do not tell."""
        return None

    def infer_dtype(self) -> DType | None:
        return None

    def check(self) -> None:
        inferred = self.infer_type()
        if inferred and self.results:
            joined(inferred, self.result.type)


@define("onnx.SequenceEmpty")
class SequenceEmptyOp(ContainerOp):
    """A sequence with no tensor."""

    def check(self) -> None:
        for result in self.results:
            _held(result, SequenceType)


@define("onnx.SequenceConstruct")
class SequenceConstructOp(ContainerOp):
    """The sequence of the operands."""

    parts = var_operand_def(ANY)

    def infer_type(self) -> Attribute | None:
        if not self.parts:
            raise Error("there is no operand")
        element = self.parts[0].type
        for part in self.parts:
            element = joined(element, part.type)
        return SequenceType(element)


@define("onnx.SequenceInsert")
class SequenceInsertOp(ContainerOp):
    """The sequence with `x` at `position`, by default its end."""

    sequence = operand_def(VALUES)
    x = operand_def(ANY)
    position = opt_operand_def(INDICES)

    def infer_type(self) -> Attribute | None:
        return joined(self.sequence.type, SequenceType(self.x.type))


@define("onnx.SequenceErase")
class SequenceEraseOp(ContainerOp):
    """The sequence without the tensor at `position`, by default its last."""

    sequence = operand_def(VALUES)
    position = opt_operand_def(INDICES)

    def infer_type(self) -> Attribute | None:
        _held(self.sequence, SequenceType)
        return self.sequence.type


@define("onnx.SequenceAt")
class SequenceAtOp(ContainerOp):
    """The tensor at `position`."""

    sequence = operand_def(VALUES)
    position = operand_def(INDICES)

    def infer_type(self) -> Attribute | None:
        return _held(self.sequence, SequenceType)


@define("onnx.SequenceLength")
class SequenceLengthOp(ContainerOp):
    """The number of tensors."""

    sequence = operand_def(VALUES)

    def infer_type(self) -> Attribute | None:
        _held(self.sequence, SequenceType)
        return tensor_type((), np.int64)


@define("onnx.SplitToSequence")
class SplitToSequenceOp(ContainerOp):
    """`x` cut along `axis` into parts of the size or sizes `split`, or else into single slices."""

    x = operand_def(ANY)
    split = opt_operand_def(INDICES)
    axis = int_prop(0)
    keepdims = flag_prop(True)

    def infer_type(self) -> Attribute | None:
        shape = [*shape_of(self.x)]
        axis = normalize_axis(self.axis, len(shape))
        shape[axis : axis + 1] = [None] if self.split else [1] if self.keepdims else []
        return SequenceType(tensor_type(shape, dtype_of(self.x)))


@define("onnx.ConcatFromSequence")
class ConcatFromSequenceOp(ContainerOp):
    """The tensors joined along `axis`, or with `new_axis` stacked along it."""

    sequence = operand_def(VALUES)
    axis = int_prop()
    new_axis = flag_prop()

    def infer_type(self) -> Attribute | None:
        if (element := _held(self.sequence, SequenceType)) is None:
            return None
        shape = [*shape_of(element)]
        axis = normalize_axis(self.axis, len(shape) + self.new_axis)
        shape[axis : axis if self.new_axis else axis + 1] = [None]
        return tensor_type(shape, dtype_of(element))


@define("onnx.Optional")
class OptionalOp(ContainerOp):
    """An optional that holds `x`, or nothing."""

    x = opt_operand_def(VALUES)

    def infer_type(self) -> Attribute | None:
        for result in self.results:
            _held(result, OptionalType)
        return self.x and OptionalType(self.x.type)


@define("onnx.OptionalHasElement")
class OptionalHasElementOp(ContainerOp):
    """Whether the optional holds something."""

    optional = operand_def(VALUES)

    def infer_type(self) -> Attribute | None:
        _held(self.optional, OptionalType)
        return tensor_type((), np.bool_)


@define("onnx.OptionalGetElement")
class OptionalGetElementOp(ContainerOp):
    """What the optional holds. It must not be empty."""

    optional = operand_def(VALUES)

    def infer_type(self) -> Attribute | None:
        return _held(self.optional, OptionalType)
