import numpy as np
from xdsl.irdl import operand_def

from qopt import Error, extend


@extend.define("npu.mul_add")
class MulAddOp(extend.Op):
    """`a * b + c` on floats of one shape, with one rounding."""

    a = operand_def()
    b = operand_def()
    c = operand_def()

    def check(self):
        if {extend.dtype_of(x).name for x in self.operands} != {"float32"}:
            raise Error("the operands must be float32")

    def infer_shape(self, a, b, c):
        if not a == b == c:
            raise Error("the operands must have one shape")
        return a


@extend.kernel(MulAddOp)
def mul_add(op, a, b, c):
    return a.astype(np.float64) * b + c


@extend.error_rule(MulAddOp)
def mul_add_error(op, operands, errors, rounding):
    (a, b, c), (da, db, dc) = map(np.abs, operands), errors
    inherited = a * db + b * da + da * db + dc
    return inherited + rounding(a * b + c + inherited, 2)
