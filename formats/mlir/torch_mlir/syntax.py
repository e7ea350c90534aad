"""The types and ops of torch-mlir's text. They last only from the parser to the importer."""

import re
import struct
from functools import lru_cache
from typing import Any, Self, cast

import numpy as np
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    FloatAttr,
    IntegerAttr,
    NoneType,
    StringAttr,
    TensorType,
    UnrankedTensorType,
    f64,
    i64,
)
from xdsl.ir import Attribute, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import IRDLOperation, irdl_attr_definition, irdl_op_definition, opt_prop_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from ....dialects.tensors import element_dtype, shape_of
from ....numerics.arrays import DType, Shape


@irdl_attr_definition
class ValueTensorType(ParametrizedAttribute, TypeAttribute):
    """`!torch.vtensor<[1,?],f32>`. The rank may be `*`, and the element type `unk`."""

    name = "torch.vtensor"

    tensor: Attribute
    """The builtin tensor type that says the same, with elements of `none` for `unk`."""

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[Attribute]:
        def parse_size() -> int:
            size = -1 if parser.parse_optional_punctuation("?") else parser.parse_integer(False)
            return DYNAMIC_INDEX if size == -1 else size

        if not parser.parse_optional_punctuation("<"):
            return [UnrankedTensorType(NoneType())]
        shape = None
        if not parser.parse_optional_punctuation("*"):
            shape = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_size)
        parser.parse_punctuation(",")
        element = NoneType() if parser.parse_optional_keyword("unk") else parser.parse_type()
        parser.parse_punctuation(">")
        return [UnrankedTensorType(element) if shape is None else TensorType(element, shape)]

    def print_parameters(self, printer: Printer) -> None:
        tensor: Any = self.tensor
        sizes = "*"
        if not isinstance(self.tensor, UnrankedTensorType):
            listed = ("?" if size == DYNAMIC_INDEX else str(size) for size in tensor.get_shape())
            sizes = f"[{','.join(listed)}]"
        element = "unk" if tensor.element_type == NoneType() else tensor.element_type
        printer.print_string(f"<{sizes},{element}>")


class _Opaque(ParametrizedAttribute, TypeAttribute):
    """A type whose parameters, as in `!torch.list<int>`, say nothing that its values do not."""

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[Attribute]:
        depth = int(bool(parser.parse_optional_punctuation("<")))
        while depth:
            token = parser._consume_token()  # pyright: ignore[reportPrivateUsage]
            if not token.text:
                parser.raise_error("expected '>'")
            depth += {"<": 1, ">": -1}.get(token.text, 0)
        return []


_CODES = {"qint8": "int8", "quint8": "uint8", "qint16": "int16", "qint32": "int32"}
CODE_TYPES = {f"torch.{name}": codes for name, codes in _CODES.items()}
_OPAQUE = {
    name: irdl_attr_definition(type("Opaque", (_Opaque,), {"name": f"torch.{name}"}))
    for name in (
        "none",
        "int",
        "float",
        "bool",
        "str",
        "number",
        "Device",
        "list",
        "optional",
        *_CODES,
    )
}


class TorchOp(IRDLOperation):
    """The importer checks these, so they declare nothing but their properties."""


@irdl_op_definition
class OperatorOp(TorchOp):
    """`torch.operator "onnx.Relu"(%x) {torch.onnx.name = value} : (types) -> types`."""

    name = "torch.operator"

    operator = opt_prop_def(Attribute, prop_name="name")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operator, start = StringAttr(parser.parse_str_literal()), parser.pos
        operands = parser.parse_op_args_list()
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        regions = [parser.parse_optional_region()]
        while regions[-1] and parser.parse_optional_punctuation(","):
            regions.append(parser.parse_region())
        return cls.create(
            operands=parser.resolve_operands(operands, signature.inputs.data, start),
            result_types=signature.outputs.data,
            properties={"name": operator},
            attributes=attributes,
            regions=[region for region in regions if region],
        )


@irdl_op_definition
class NoneOp(TorchOp):
    """An optional operand that is left out."""

    name = "torch.constant.none"

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.create(result_types=[_OPAQUE["none"].new([])])


@irdl_op_definition
class LiteralOp(TorchOp):
    """`torch.vtensor.literal(dense<1> : tensor<si8>) : type`."""

    name = "torch.vtensor.literal"

    value = opt_prop_def(Attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_parens():
            value = parser.parse_attribute()
        parser.parse_punctuation(":")
        return cls.create(result_types=[parser.parse_type()], properties={"value": value})


@irdl_op_definition
class YieldOp(TorchOp):
    """Ends a subgraph. It is parsed so that the op around it can be refused by name."""

    name = "torch.operator_terminator"

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        ):
            parser.parse_punctuation(":")
            parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        return cls.create()


class ScalarOp(TorchOp):
    """`torch.constant.int 3`, and the like for floats, booleans and strings."""

    value = opt_prop_def(Attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kind = cls.name.rpartition(".")[2]
        if kind == "float":
            value = _parse_float(parser)
        elif kind in ("int", "bool"):
            value = IntegerAttr(parser.parse_integer(), i64)
        else:
            value = StringAttr(parser.parse_str_literal())
        type = _OPAQUE.get(kind, _OPAQUE["Device"]).new([])
        return cls.create(result_types=[type], properties={"value": value})


def _parse_float(parser: Parser) -> Attribute:
    text = parser._current_token.text  # pyright: ignore[reportPrivateUsage]
    if re.fullmatch("0x[0-9A-Fa-f]{16}", text):  # The bits of a value such as -inf.
        return FloatAttr(struct.unpack(">d", parser.parse_integer().to_bytes(8))[0], f64)
    return FloatAttr(float(parser.parse_number()), f64)


class CallOp(TorchOp):
    """`torch.aten.mm %a, %b : type, type -> type`. Casts have `to` for the arrow."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, listed = parser.pos, parser.parse_optional_undelimited_comma_separated_list
        is_bracketed = parser.parse_optional_punctuation("(")
        operands = listed(parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand)
        if is_bracketed:
            parser.parse_punctuation(")")
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_type
        )
        if types is None:
            types = listed(parser.parse_optional_type, parser.parse_type) or []
        results = []
        if parser.parse_optional_punctuation("->") or parser.parse_optional_keyword("to"):
            results = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        values = parser.resolve_operands(operands or [], types, start)
        return cls.create(operands=values, result_types=results, attributes=attributes)


_FAMILIES = {
    r"torch\.constant\.(int|float|bool|str|device)": ScalarOp,
    r"torch\.(aten|prims|quantized_decomposed)\.[\w.]+": CallOp,
    r"torch\.(derefine|tensor_static_info_cast|prim\.(ListConstruct|ListUnpack))": CallOp,
    r"torch\.prim\.(NumToTensor\.Scalar|abs\.Scalar|(max|min)\.int|unchecked_cast|tolist)": CallOp,
}


@lru_cache(maxsize=1024)
def op_named(name: str) -> type[TorchOp] | None:
    """The torch-level ops are too many to list, and share a few syntaxes."""
    for pattern, family in _FAMILIES.items():
        if re.fullmatch(pattern, name):
            kind: Any = type(family.__name__, (family,), {"name": name})
            return irdl_op_definition(cast(type[TorchOp], kind))
    return None


TYPES = (ValueTensorType, *_OPAQUE.values())
OPS = (OperatorOp, NoneOp, LiteralOp, YieldOp)


def declared_type(type: Attribute) -> tuple[Shape | None, DType | None]:
    """What a vtensor says of its shape and its elements, or of their codes."""
    if not isinstance(type, ValueTensorType):
        return None, None
    tensor: Any = type.tensor
    shape = shape_of(tensor) if isinstance(type.tensor, TensorType) else None
    if (element := tensor.element_type).name in CODE_TYPES:
        return shape, np.dtype(CODE_TYPES[element.name])
    return shape, None if element == NoneType() else element_dtype(element)
