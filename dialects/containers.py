"""The types of ONNX's sequences and optionals. At run time each is a vector of Python objects."""

from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition


class Container(ParametrizedAttribute, TypeAttribute):
    element: Attribute


@irdl_attr_definition
class SequenceType(Container):
    """`!onnx.sequence<tensor<?x4xf32>>`, or `!onnx.sequence<f32>` for one that is still empty."""

    name = "onnx.sequence"

    element: Attribute  # Declared again, since xDSL compares only a class's own fields.


@irdl_attr_definition
class OptionalType(Container):
    """It holds a tensor, a sequence or nothing."""

    name = "onnx.optional"

    element: Attribute


def is_container(value: SSAValue) -> bool:
    return isinstance(value.type, Container)
