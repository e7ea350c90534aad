"""The op that ends a body."""

from collections.abc import Sequence

from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import IsTerminator, Pure

from ..errors import Error


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Ends a body, and gives its results: `onnx.Yield %a : tensor<2xf32>`."""

    name = "onnx.Yield"

    traits = traits_def(IsTerminator(), Pure())


def yielded(body: Block) -> Sequence[SSAValue]:
    if not isinstance(body.last_op, YieldOp):
        raise Error("a body must end with onnx.Yield")
    return body.last_op.operands
