"""Other compilers' ops round as often as they say: once in a conversion, at each term of a sum."""

import math
from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from support.foreign import Function, structured

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
NARROW = {"f16": F16, "bf16": BF16, "f8E5M2": ml_dtypes.float8_e5m2}
NARROW["f8E4M3FN"] = ml_dtypes.float8_e4m3fn


def given(f, values, element, source="f64"):
    """An input that is converted inside the function."""
    values = np.asarray(values)
    shape = "".join(f"{size}x" for size in values.shape)
    x = f.input(shape + source, values=values.ravel())
    op = "arith.sitofp" if source[0] == "i" else "arith.truncf"
    return x if element == source else f.generic(op, [x], shape + element)


def results(f, *values):
    for value in values:
        f.output("", value)
    return [x.astype(np.float64).tolist() for x in f.run()]


def nearest(value, dtype):
    step = Fraction(2) ** (math.frexp(value)[1] - 1 - ml_dtypes.finfo(dtype).nmant)
    return float(round(Fraction(value) / step) * step)


@pytest.mark.parametrize("element", NARROW)
def test_a_double_rounds_once(element):
    half = float(ml_dtypes.finfo(NARROW[element]).eps) / 2
    values = [
        s * (1 + k * half + d) for s, k, d in product((1, -4), (1, 3), (2**-40, 0, -(2**-40)))
    ]
    f = Function()
    assert results(f, given(f, values, element)) == [[nearest(x, NARROW[element]) for x in values]]


@pytest.mark.parametrize("bits", [32, 64])
def test_an_integer_rounds_once(bits):
    ties = [(256 + k) << shift for k, shift in product((1, 3), (1, 20, bits - 10))]
    values = [sign * (tie + d) for sign, tie, d in product((1, -1), ties, (1, 0, -1))]
    f = Function()
    x = given(f, values, f"i{bits}", f"i{bits}")
    casts = [f.generic(op, [x], f"{len(values)}xbf16") for op in ("arith.sitofp", "tosa.cast")]
    assert results(f, *casts) == [[nearest(value, BF16) for value in values]] * 2


def test_fma_of_bfloat16_rounds_once():
    f = Function()  # 17 * 17 is a tie.
    x, z = given(f, [17, 17], "bf16"), given(f, [2.0**-30, -(2.0**-30)], "bf16")
    assert results(f, f.generic("math.fma", [x, x, z], "2xbf16")) == [[290, 288]]


def test_rsqrt_of_float16_rounds_once():
    f, values = Function(), np.arange(1, 200)
    y = f.generic("math.rsqrt", [given(f, values, "f16")], "199xf16")
    assert results(f, y) == [[nearest(x**-0.5, F16) for x in values]]


@pytest.mark.parametrize(("element", "most"), [("f16", 4), ("f32", 10), ("f64", 22)])
def test_logarithms_of_powers_are_whole(element, most):
    f, twos, tens = Function(), range(-3 * most, 3 * most), range(most + 1)
    logarithms = [
        f.generic(f"math.log{base}", [x], f"{len(powers)}x{element}")
        for base, powers in ((2, twos), (10, tens))
        for x in [given(f, [float(base**n) for n in powers], element)]
    ]
    assert results(f, *logarithms) == [[*twos], [*tens]]


@pytest.mark.parametrize("element", ["f64", "f32", *NARROW])
def test_extremes_order_the_zeros(element):
    f, rows = Function(), [[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0], [0.0, 0.0], [-1.0, -0.0]]
    both, (x, y) = given(f, rows, element), (given(f, c, element) for c in np.transpose(rows))
    found = []
    for op, start in (("arith.maximumf", -9), ("arith.minimumf", 9)):
        body = [("r", op, "a b")]
        found.append(f.generic(op, [x, y], f"5x{element}"))
        found += structured(
            f, "i, j", "i, j; i", [both], [given(f, [start] * 5, element)], body, "r"
        )
    expected = [[0.0, 0.0, -0.0, 0.0, -0.0]] * 2 + [[-0.0, -0.0, -0.0, 0.0, -1.0]] * 2
    assert str(results(f, *found)) == str(expected)


@pytest.mark.parametrize("element", ["f16", "bf16", "f8E5M2"])
def test_linalg_sums_term_by_term(element):
    f, dtype = Function(), NARROW[element]
    a, b, total = (f.random.normal(size=s).astype(dtype) for s in ((3, 60), (60, 2), (3, 2)))
    *factors, start = (given(f, x, element) for x in (a, b, total))
    body = [("p", "arith.mulf", "a b"), ("r", "arith.addf", "c p")]
    (y,) = structured(f, "i, j, k", "i, k; k, j; i, j", factors, [start], body, "r")
    for k in range(60):
        total = total + a[:, k, None] * b[k]
    assert results(f, y) == [total.astype(float).tolist()]


def test_a_scan_and_a_softmax_of_bfloat16_stop_growing():
    f = Function()
    x, start = given(f, np.ones((1, 300)), "bf16"), given(f, [0.0], "bf16")
    f.lines.append(
        f'%sums, %total = "iree_linalg_ext.scan"({x}, {x}, {start}) '
        "<{dimension = 1 : i64, inclusive = true}> ({ ^bb0(%a: bf16, %b: bf16):\n"
        '%r = "arith.addf"(%a, %b) : (bf16, bf16) -> bf16\n'
        '"iree_linalg_ext.yield"(%r) : (bf16) -> () }) : '
        f"({f.types[x]}, {f.types[x]}, {f.types[start]}) -> ({f.types[x]}, {f.types[start]})"
    )
    f.types.update({"%sums": f.types[x], "%total": f.types[start]})
    shares = f.generic("linalg.softmax", [x, x], "1x300xbf16", "dimension = 1 : i64")
    sums = [min(n, 256) for n in range(1, 301)]
    assert results(f, "%sums", "%total", shares) == [[sums], [256], [[1 / 256] * 300]]


@pytest.mark.parametrize(("accumulator", "total"), [("f16", 2048), ("f32", 2100)])
def test_tosa_sums_in_its_accumulator(accumulator, total):
    f, ones = Function(), np.ones((1, 1, 2100, 1))
    x, zero, bias = given(f, ones, "f16"), given(f, [0.0], "f16"), given(f, [2.0], "f16")
    window = f"acc_type = {accumulator}, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>, "
    operands, one = [x, x, bias, zero, zero], "1x1x1x1xf16"
    conv = f.generic("tosa.conv2d", operands, one, window + "dilation = array<i64: 1, 1>")
    pool = f.generic(
        "tosa.avg_pool2d", [x, zero, zero], one, window + "kernel = array<i64: 1, 2100>"
    )
    operands = [given(f, ones[..., 0], "f16"), given(f, ones[0], "f16"), zero, zero]
    matmul = f.generic("tosa.matmul", operands, f"1x1x1x{accumulator}")
    found = [np.ravel(x).item() for x in results(f, conv, pool, matmul)]
    assert found == [total + 2, nearest(total / 2100, F16), total]


def test_tosa_reduces_float16_in_its_type_and_bfloat16_in_float32():
    f = Function()
    sums = [
        f.generic("tosa.reduce_sum", [given(f, np.ones(2112), x)], f"1x{x}", "axis = 0 : i32")
        for x in ("f16", "bf16")
    ]
    assert results(f, *sums) == [[2048], [2112]]


@pytest.mark.parametrize("element", ["f8E5M2", "f8E4M3FN"])
def test_tosa_on_float8(element):
    f, values = Function(), np.reshape([-1.0, np.nan, -3.0, -0.5], (1, 2, 2, 1))
    x, zero = given(f, values, element), given(f, [0.0], element)
    clean = given(f, np.nan_to_num(values, nan=-1.5), element)
    ignore, type = "nan_mode = #tosa.nan_mode<IGNORE>", f"1x2x2x1x{element}"
    window = "kernel = array<i64: 2, 2>, stride = array<i64: 1, 1>, pad = array<i64: 1, 0, 1, 0>"
    found = results(
        f,
        f.generic("tosa.max_pool2d", [x], type, f"{window}, {ignore}"),
        f.generic("tosa.max_pool2d", [clean], type, window),
        f.generic("tosa.avg_pool2d", [clean, zero, zero], type, f"{window}, acc_type = f16"),
        f.generic("tosa.argmax", [x], "1x2x1xi32", f"axis = 2 : i32, {ignore}"),
        f.generic("tosa.argmax", [clean], "1x2x1xi32", "axis = 2 : i32"),
        f.generic("tosa.reverse", [clean], type, "axis = 2 : i32"),
        f.generic("tosa.cast", [clean], "1x2x2x1xi8"),
    )
    highest, means = [-1, -1, -1, -0.5], [-1, -1.25, -2, -1.5]
    expected = [highest, highest, means, [0, 1], [0, 1], [-1.5, -1, -0.5, -3], [-1, -2, -3, 0]]
    assert [np.ravel(x).tolist() for x in found] == expected


@pytest.mark.parametrize("element", ["f32", *NARROW])
def test_a_hexadecimal_scalar_is_a_bit_pattern(element):
    f, dtype = Function(), np.dtype(NARROW.get(element, np.float32))
    bits = int(np.array(-1.5, dtype).view(f"u{dtype.itemsize}"))
    f.lines.append(f'%c = "arith.constant"() <{{value = {bits:#x} : {element}}}> : () -> {element}')
    f.types["%c"] = element
    assert results(f, f.generic("tensor.splat", ["%c"], f"1x{element}")) == [[-1.5]]
