"""Ops that combine or rank the elements along axes."""

from typing import ClassVar

import numpy as np
from xdsl.irdl import operand_def, opt_operand_def, var_operand_def

from ...numerics.arrays import DType
from ..base import Op, check_same_dtype, define
from ..properties import flag_prop, int_prop
from ..tensors import ANY, INDICES, NUMBERS
from .attributes import text_prop


class Reduction(Op):
    """Without `axes`, all are reduced, or with `noop_with_empty_axes` none."""

    x = operand_def(ANY)
    axes = opt_operand_def(INDICES)
    keepdims = flag_prop(True)
    noop_with_empty_axes = flag_prop()


@define("onnx.ReduceSum")
class ReduceSumOp(Reduction):
    """The sum along `axes`."""


@define("onnx.ReduceMean")
class ReduceMeanOp(Reduction):
    """The mean along `axes`."""


@define("onnx.ReduceMax")
class ReduceMaxOp(Reduction):
    """The greatest element along `axes`."""


@define("onnx.ReduceMin")
class ReduceMinOp(Reduction):
    """The least element along `axes`."""


@define("onnx.ReduceProd")
class ReduceProdOp(Reduction):
    """The product along `axes`."""


@define("onnx.ReduceSumSquare")
class ReduceSumSquareOp(Reduction):
    """The sum of squares along `axes`."""


@define("onnx.ReduceL1")
class ReduceL1Op(Reduction):
    """The sum of magnitudes along `axes`."""


@define("onnx.ReduceL2")
class ReduceL2Op(Reduction):
    """The root of the sum of squares along `axes`."""


@define("onnx.ReduceLogSum")
class ReduceLogSumOp(Reduction):
    """The logarithm of the sum along `axes`."""


@define("onnx.ReduceLogSumExp")
class ReduceLogSumExpOp(Reduction):
    """The logarithm of the sum of exponentials along `axes`."""


class ArgExtreme(Op):
    x = operand_def(NUMBERS)
    axis = int_prop(0)
    keepdims = flag_prop(True)
    select_last_index = flag_prop()

    def infer_dtype(self) -> DType | None:
        return np.dtype(np.int64)


@define("onnx.ArgMax")
class ArgMaxOp(ArgExtreme):
    """The index of the greatest element along `axis`."""


@define("onnx.ArgMin")
class ArgMinOp(ArgExtreme):
    """The index of the least element along `axis`."""


@define("onnx.TopK")
class TopKOp(Op):
    """The `k` largest or smallest elements along `axis`, in order, and their indices.

    Without `sorted`, another runtime may give them in any order.
    """

    x = operand_def(NUMBERS)
    k = operand_def(INDICES)
    axis = int_prop(-1)
    largest = flag_prop(True)
    sorted = flag_prop(True)

    MOST_RESULTS: ClassVar[int] = 2


class Cumulative(Op):
    x = operand_def(NUMBERS)
    axis = operand_def(INDICES)
    exclusive = flag_prop()
    reverse = flag_prop()


@define("onnx.CumSum")
class CumSumOp(Cumulative):
    """The running sum along `axis`."""


@define("onnx.CumProd")
class CumProdOp(Cumulative):
    """The running product along `axis`."""


@define("onnx.Einsum")
class EinsumOp(Op):
    """The sum of products that `equation` writes in Einstein's notation."""

    factors = var_operand_def(NUMBERS)
    equation = text_prop()

    def check(self) -> None:
        check_same_dtype(*self.factors)
