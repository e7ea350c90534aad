"""The checker must catch, and name, passes that give well-formed IR with wrong numbers."""

from dataclasses import dataclass, replace

import numpy as np
import onnx.parser
import pytest
from xdsl.passes import ModulePass

import qopt
from qopt.checks.check.passes import check_passes
from qopt.dialects import qint, torch
from qopt.dialects.locations import source_name
from qopt.dialects.onnx.constant import constant_value
from qopt.dialects.onnx.movement import PadOp
from qopt.passes.pipelines import lowering_passes
from qopt.passes.rewriting import sweep

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
main (float[2,2,6,6] x) => (uint8[2,2,6,6] y, float[2,2] z)
<float xs = {0.5}, uint8 xz = {121}, float ys = {8.0}, uint8 yz = {101}, float ts = {5.3},
 int8[2,2,3,3] w = {1,-2,3,0,1,-1,2,0,1, -1,1,0,2,-3,1,0,1,-1,
                    2,1,-1,0,-2,1,1,0,-1, 0,1,1,-2,1,0,3,-1,-2},
 float[2] ws = {1.0, 2.0}, int8[2] b = {11, -5}, float bs = {0.25},
 int8[2,2] v = {3, -1, 2, 5}, float[2] vs = {0.1, 0.7}, int64[8] pads = {0,0,1,1,0,0,1,1}>
{
  [quantize] q = QuantizeLinear(x, xs, xz)
  xf = DequantizeLinear(q, xs, xz)
  wf = DequantizeLinear<axis = 0>(w, ws)
  bf = DequantizeLinear(b, bs)
  padded = Pad(xf, pads)
  [conv] c = Conv(padded, wf, bf)
  cq = QuantizeLinear(c, ys, yz)
  cf = DequantizeLinear(cq, ys, yz)
  [add] a = Add(cf, xf)
  r = Relu(a)
  y = QuantizeLinear(r, ts, yz)
  yf = DequantizeLinear(y, ts, yz)
  [pool] p = AveragePool<kernel_shape = [7, 7], pads = [1, 1, 0, 0]>(yf)
  pq = QuantizeLinear(p, xs)
  pf = DequantizeLinear(pq, xs)
  flat = Flatten(pf)
  vf = DequantizeLinear<axis = 1>(v, vs)
  [dense] z = Gemm<alpha = 2.0>(flat, vf)
}
"""


def changed(op, builder, operands=None, **changes):
    return builder.emit(type(op), operands or op.inputs, op.result.type, **op.settings() | changes)


def setting(**changes):
    return lambda op, builder: changed(op, builder, **changes)


def accumulator_grid(op):
    return (op.x_quant.real_scale * op.w_quant.real_scale).reshape(-1, 1, 1)


def bias_rounded(op, builder):
    real = op.bias_quant.dequantize(constant_value(op.bias), np.float64)
    rounded = np.rint(real / accumulator_grid(op)) * accumulator_grid(op)
    return changed(op, builder, [op.x, op.w, builder.constant(rounded)], bias_quant=None)


def bias_unscaled(op, builder):
    return changed(op, builder, bias_quant=replace(op.bias_quant, scale=np.array(1.0)))


def bias_codes_reused(op, builder):
    return changed(op, builder, bias_quant=replace(op.bias_quant, scale=accumulator_grid(op)))


def wrong_axis(op, builder):
    return changed(op, builder, w_quant=op.w_quant.map(lambda p: p.swapaxes(0, 1) if p.ndim else p))


def first_scale_only(op, builder):
    return changed(op, builder, w_quant=op.w_quant.map(lambda p: p.reshape(-1)[0, ...]))


def padding_with_0(op, builder):
    return changed(op, builder, [op.x, op.pads])


def zero_point_dropped(op, builder):
    return changed(op, builder, [op.x, op.w, None, None, op.bias])


def kernel_flipped(op, builder):
    flipped = builder.constant(constant_value(op.w)[..., ::-1])
    return changed(op, builder, [op.x, flipped, *op.inputs[2:]])


def zero_point_before_rounding(op, builder):
    offset = op.offset + (op.zero_point.astype(np.int64) << op.shift)
    return changed(op, builder, offset=offset, zero_point=None)


def truncating(op, builder):
    return changed(op, builder, offset=op.offset - (np.int64(1) << op.shift - 1) + 1)


def short_multipliers(op, builder):
    spare = int(op.shift) - 10
    short = {name: getattr(op, name) >> spare for name in ("a_multiplier", "b_multiplier")}
    return changed(op, builder, shift=np.array(10), **short)


FUSE, GROUPS, QINT = "fuse-quantized-ops", "broadcast-group-scales", "convert-torch-to-qint"
FAULTS = {
    "bias re-rounded": (FUSE, torch.ConvOp, bias_rounded, "conv"),
    "bias unscaled": (FUSE, torch.ConvOp, bias_unscaled, "conv"),
    "bias codes reused": (FUSE, torch.ConvOp, bias_codes_reused, "conv"),
    "padding with 0": (FUSE, PadOp, padding_with_0, "conv"),
    "relu dropped": (FUSE, torch.AddOp, setting(min=None), "add"),
    "alpha dropped": (FUSE, torch.MatMulOp, setting(alpha=None), "dense"),
    "wrong axis": (FUSE, torch.ConvOp, wrong_axis, "conv"),
    "one scale for all channels": (GROUPS, torch.ConvOp, first_scale_only, "conv"),
    "zero point dropped": (QINT, qint.ConvOp, zero_point_dropped, "conv"),
    "kernel flipped": (QINT, qint.ConvOp, kernel_flipped, "conv"),
    "ties away in a rescale": (QINT, qint.RescaleOp, setting(rounding="half_away"), "conv"),
    "ties up in a quantize": (QINT, qint.QuantizeOp, setting(rounding="half_up"), "quantize"),
    "zero point before rounding": (QINT, qint.RescaleOp, zero_point_before_rounding, "conv"),
    "truncation": (QINT, qint.RescaleOp, truncating, "conv"),
    "10-bit multipliers": (QINT, qint.AddOp, short_multipliers, "add"),
    "padding counted": ("clean-up", qint.AveragePoolOp, setting(count_include_pad=True), "pool"),
}


def broken(real, kind, sabotage):
    @dataclass(frozen=True)
    class Broken(ModulePass):
        name = real.name

        def apply(self, ctx, op):
            real.apply(ctx, op)
            sweep(op, {kind: sabotage})

    return Broken()


def load(bias_scale=0.25):
    return qopt.load(
        onnx.parser.parse_model(MODEL.replace("bs = {0.25}", f"bs = {{{bias_scale}}}"))
    )


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.usefixtures("verdicts_only")
def test_a_broken_pass_is_caught_and_named(fault):
    culprit, kind, sabotage, layer = FAULTS[fault]
    # A bias off the accumulator's grid leaves no exact ties, which the tie faults need.
    module = load(2.0 if "ties" in fault or "before rounding" in fault else 0.25)
    assert qopt.check(module).verdict in ("exact", "rounding")
    passes = [broken(p, kind, sabotage) if p.name == culprit else p for p in lowering_passes()]
    report, _ = check_passes(module, passes)
    found = report.to_json()
    assert (found["first_wrong"]["pass"], found["first_wrong"]["name"]) == (culprit, layer)
    assert [row["name"] for row in found["layers"] if row["verdict"] == "wrong"] == [layer]
    assert f"element {found['first_wrong']['index']} " in str(report)


def test_swapped_results_are_caught():
    @dataclass(frozen=True)
    class Swap(ModulePass):
        name = "swap"

        def apply(self, ctx, op):
            returned = op.ops.first.get_return_op()
            returned.operands = returned.operands[::-1]

    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[4] x) => (float[4] a, float[4] b)'
    module = qopt.load(onnx.parser.parse_model(text + "{ a = Relu(x) b = Add(x, x) }"))
    assert check_passes(module, [Swap()])[0].verdict == "wrong"


def test_the_real_value_judges_where_float32_is_the_inexact_side():
    module = qopt.load(
        onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]> g (uint8[1] a, uint8[1] b) => (uint8[1] y)
        <float s = {0.19}, float t = {0.38}>
        { p = DequantizeLinear(a, s) q = DequantizeLinear(b, s)
          r = Add(p, q) y = QuantizeLinear(r, t) }
        """)
    )
    inputs = [np.uint8([0]), np.uint8([7])]
    assert qopt.run(module, inputs)["y"] == 3
    assert qopt.run(qopt.lower(module), inputs)["y"] == 4
    assert qopt.check(module, inputs).verdict == "exact"


def test_a_tie_that_a_multiplier_misses_is_rounding():
    module = qopt.load(
        onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]> g (uint8[256] x) => (uint8[256] y)
        <float s = {1.0}, float t = {6.0}> { p = DequantizeLinear(x, s) y = QuantizeLinear(p, t) }
        """)
    )
    assert qopt.check(module, [np.arange(256, dtype=np.uint8)]).verdict == "rounding"


def twins(second_scale="t"):
    """Float32 makes 15 * 0.01 / 0.1 a tie, though it is less. Each branch then multiplies it."""
    return qopt.load(
        onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]> g (uint8[256] x) => (c, d)
        <float s = {{0.01}}, float t = {{0.1}}, float u = {{0.2}}>
        {{ p = DequantizeLinear(x, s)
          a = QuantizeLinear(p, t) af = DequantizeLinear(a, t) aq = QuantizeLinear(af, s)
          c = MatMulInteger(aq, x)
          [twin] b = QuantizeLinear(p, {second_scale})
          bf = DequantizeLinear(b, t) bq = QuantizeLinear(bf, s)
          d = MatMulInteger(bq, bq) }}
        """)
    )


def test_ops_that_are_merged_still_end_their_layers():
    report, lowered = check_passes(twins(), lowering_passes(), [np.arange(256, dtype=np.uint8)])
    assert sum(isinstance(op, qint.RescaleOp) for op in lowered.walk()) == 2
    assert len(report.to_json()["layers"]) == 6
    assert report.verdict == "exact"


def test_a_merge_of_unequal_ops_is_caught():
    @dataclass(frozen=True)
    class Merge(ModulePass):
        name = "merge"

        def apply(self, ctx, op):
            first, _, twin, _ = (x for x in op.walk() if x.name == "onnx.QuantizeLinear")
            twin.result.replace_all_uses_with(first.result)
            twin.parent.erase_op(twin)

    assert check_passes(twins("u"), [Merge()])[0].to_json()["first_wrong"]["name"] == "twin"


def test_every_op_keeps_its_name_and_the_source_is_untouched():
    module = load()
    before = str(module)
    names = {op.name: source_name(op) for op in qopt.lower(module).walk()}
    assert [names[f"qint.{op}"] for op in ("conv", "rescale", "add", "matmul")] == [
        *("conv", "conv", "add", "dense")
    ]
    assert str(module) == before
