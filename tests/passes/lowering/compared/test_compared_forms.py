"""Each row of a table of compared forms, on its real back end; and that the rest is marked."""

from dataclasses import replace

import numpy as np
import pytest

import qopt
from qopt.numerics.arrays import named_dtype
from qopt.passes.list_float_ops import unverified_ops
from qopt.passes.lowering.compared import TABLES
from qopt.passes.lowering.compared.rows import Row
from support.backends.cases import Maker, run_lowered
from support.backends.differential import DRAWN, ON_ARM, compare, host_target, table_of
from support.programs import parse_graph

ROWS = [
    pytest.param(name, index, id=f"{name}-{row.name}-{index}")
    for name in DRAWN
    for index, row in enumerate(TABLES[name.removesuffix("-default")])
]


def claims(form):
    return {*form.codes, f"{form.weights} weights", *form.options}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "index"), ROWS)
def test_every_type_and_option_of_a_row_gives_the_back_ends_bits(back_end, name, index):
    if ON_ARM and name in ("fbgemm", "qnnpack"):
        pytest.skip("no target describes PyTorch on Arm")
    real, target = back_end(name), host_target(name)
    if index >= len(table := table_of(target)):
        pytest.skip("the table for Arm lacks this row")
    row = table[index]
    untried = {*row.codes, *(f"{weights} weights" for weights in row.weights), *row.options}
    count = 2 * max(len(row.options), len(row.codes), 3)
    for first in range(0, 8 * count, count):
        outcomes = compare(real, target, row, range(first, first + count))
        assert [str(outcome) for outcome in outcomes if outcome.is_fault] == []
        forms = [outcome.form for outcome in outcomes if outcome.verdict == "equal"]
        untried -= set().union(*map(claims, filter(None, forms)))
        if not untried:
            break
    assert not untried


def test_a_false_row_is_caught(back_end, monkeypatch):
    real, row = back_end("fbgemm"), Row("requantize", ("uint8",), options=("new grid",))
    monkeypatch.setitem(TABLES, "fbgemm", (*TABLES["fbgemm"], row))
    assert any(outcome.is_fault for outcome in compare(real, "fbgemm", row, range(0, 60, 3)))


def marks(body, target, codes="uint8", shape="1, 2, 4"):
    graph = f"""main ({codes}[{shape}] x) => (y)
    <float s = {{0.1}}, float t = {{0.3}}, {codes} z = {{3}}, int8[2, 2, 1] w = {{1, 2, 3, 4}}>
    {{ d = DequantizeLinear(x, s, z) k = DequantizeLinear(w, s) {body} }}"""
    lowered = qopt.lower(qopt.load(parse_graph(graph)), target)
    return [reason.partition(": ")[2] for _, reason in unverified_ops(lowered)]


CONV = "c = Conv(d, k) y = QuantizeLinear(c, t, z)"
MEAN = "a = ReduceMean(d) y = QuantizeLinear(a, t, z)"
FLOATS = "a = Softmax(d) b = Exp(a) y = QuantizeLinear(b, t, z)"


@pytest.mark.parametrize(
    ("body", "target", "reasons"),
    [
        (CONV, "onnxruntime", []),
        (FLOATS, "integer", []),
        (FLOATS, "onnxruntime", ["Softmax of uint8 codes was not", "Exp of uint8 codes was not"]),
        (FLOATS, qopt.Target(conv="fixed"), ["Softmax", "Exp"]),
        ("y = Softmax(d)", qopt.Target(conv="fixed", softmax="tflite"), ["Softmax"]),
        (MEAN, "tflite", []),
        (MEAN, qopt.Target.like("tflite", mean="as-written"), ["ReduceMean"]),
        ("a = Softmax(d) y = Exp(a)", "fbgemm", ["Softmax"]),
        ("a = Exp(d) y = QuantizeLinear(a, t, z)", "qnnpack", ["table"]),
        ("c = Conv(d, k) r = Relu(c) y = QuantizeLinear(r, t, z)", "onnxruntime", ["with clamp"]),
        (
            "c = Conv(d, k) f = Flatten(c) y = QuantizeLinear(f, t, z)",
            "onnxruntime",
            ["right after"],
        ),
        ("c = Conv(d, k) f = Flatten(c) y = QuantizeLinear(f, t, z)", "fbgemm", []),
        (
            "c = Conv(d, k) q = QuantizeLinear(c, t, z) e = DequantizeLinear(q, t, z)"
            " y = QuantizeLinear(e, s, z)",
            "onnxruntime",
            ["two pairs"],
        ),
        (
            "c = Conv(d, k) q = QuantizeLinear(c, t, z) e = DequantizeLinear(q, t, z)"
            " i = Identity(e) y = QuantizeLinear(i, s, z)",
            "onnxruntime",
            ["two pairs"],
        ),
    ],
)
def test_what_no_row_lists_is_marked(body, target, reasons):
    found = marks(body, target)
    assert len(found) == len(reasons) and all(map(str.__contains__, found, reasons)), found


def test_onnxruntime_on_x86_leaves_a_layer_on_lone_int8_codes_in_float():
    assert "several readers or none" in marks(CONV, "onnxruntime", "int8")[0]


@pytest.mark.parametrize(
    ("changes", "is_marked"),
    [({}, True), ({"add": "fixed-sum"}, True), ({"conv": "float32"}, False)],
)
def test_a_derived_target_inherits_the_table_where_it_changes_nothing(changes, is_marked):
    body = "c = Conv(d, k) y = QuantizeLinear(c, t, z)".replace("k)", "v)", 1)
    body = "v = Unsqueeze(k, axes) " + body
    body = "axes = Constant<value_ints = [3, 4]>() " + body
    found = marks(body, qopt.Target.like("tosa", **changes), "int8", "1, 2, 4, 4, 4")
    assert ["3-D was not compared" in reason for reason in found] == [True] * is_marked


@pytest.mark.parametrize("narrow", ["int4", "int2"])
@pytest.mark.parametrize("base", ["tosa", "onnxruntime", "tflite"])
def test_narrow_weights_keep_the_targets_arithmetic(base, narrow):
    case, target = Maker(0, np.int8).matmul(), qopt.Target.like(base, accumulator_bits=8)
    case.w = case.w._replace(values=case.w.values.clip(-2, 1))
    packed = replace(case, w=case.w._replace(values=case.w.values.astype(named_dtype(narrow))))
    y = run_lowered(case, target)[0]
    np.testing.assert_array_equal(run_lowered(packed, target)[0], y)
    assert (y != run_lowered(case, "integer")[0]).any()
