"""The types and ops of torch-mlir's text. They last only from the parser to the importer."""

from typing import Any, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    NoneType,
    StringAttr,
    TensorType,
    UnrankedTensorType,
)
from xdsl.ir import Attribute, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import IRDLOperation, irdl_attr_definition, irdl_op_definition, opt_prop_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer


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


@irdl_attr_definition
class TorchNoneType(ParametrizedAttribute, TypeAttribute):
    name = "torch.none"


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
        return cls.create(result_types=[TorchNoneType()])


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


TYPES = (ValueTensorType, TorchNoneType)
OPS = (OperatorOp, NoneOp, LiteralOp, YieldOp)
