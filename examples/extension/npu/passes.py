from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern

from qopt import extend


class FusePattern(RewritePattern):
    def match_and_rewrite(self, op, rewriter):
        if op.name != "onnx.Add" or not op.a.has_one_use():
            return
        product = op.a.owner
        if not isinstance(product, extend.Op) or product.name != "onnx.Mul":
            return
        operands = [product.a, product.b, op.b]
        if len({x.type for x in operands}) > 1 or None in extend.shape_of(op.b):
            return  # It may broadcast.
        if extend.dtype_of(op.b) == "float32":
            rewriter.replace(op, extend.build("npu.mul_add", operands))
            rewriter.erase(product)


class FuseMulAdd(ModulePass):
    name = "fuse-mul-add"

    def apply(self, ctx, op):
        PatternRewriteWalker(FusePattern()).rewrite_module(op)
