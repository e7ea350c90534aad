"""Structured ops and `tensor` ops, against plain loops, MLIR's own definitions and IREE."""

import subprocess
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qopt
from qopt.formats.mlir.reader import parse_text
from support.exports import FLAGS
from support.foreign import Function

BODIES = {
    "add mul": lambda a, b, out: out + a * b,
    "add sub": lambda a, b, out: out + (a - b),
    "maxs sub": lambda a, b, out: max(out, a - b),
    "sub mul": lambda a, b, out: out - a * b,
}


@st.composite
def nests(draw):
    """The loops' sizes, each operand's indices as Python would write them, and a body."""
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    loops = [f"d{i}" for i in range(len(sizes))]
    forms = ["{}", "{}", "{} + {}", "{} * 2 + {}", "3 - {}", "{} // 2", "({} + {}) % 3", "0", "2"]
    loop = st.sampled_from(loops)
    indices = st.lists(st.builds(str.format, st.sampled_from(forms), loop, loop), max_size=3)
    is_plain = draw(st.booleans())
    out = draw(st.lists(loop, unique=True) if is_plain else indices)
    body = draw(st.sampled_from([*BODIES] if is_plain else [*BODIES][:2]))
    return sizes, [loops, draw(indices), draw(indices), out], body


@pytest.mark.slow
@settings(max_examples=40)
@given(nests())
def test_generic_agrees_with_plain_loops(nest):
    (sizes, accesses, body), f = nest, Function()
    counters = [dict(zip(accesses[0], point, strict=True)) for point in np.ndindex(*sizes)]
    places = [[tuple(eval(i, point) for i in access) for point in counters] for access in accesses]
    shapes = [[f"{max(axis) + 1}x" for axis in zip(*each, strict=True)] for each in places]
    operands = [f.input(f"{''.join(shape)}i32", -99, 99) for shape in shapes]
    _, a, b, out = map(np.copy, f.inputs.values())
    for _, i, j, k in zip(*places, strict=True):
        out[k] = BODIES[body](a[i], b[j], out[k])
    maps = [f"affine_map<({', '.join(accesses[0])}) -> ({', '.join(x)})>" for x in accesses]
    maps = ", ".join(maps).replace("//", "floordiv").replace("%", "mod")
    outer, inner = body.split()
    text = f""""linalg.generic"({", ".join(operands)}) <{{indexing_maps = [{maps}]}}> ({{
      ^bb0(%unused: i32, %a: i32, %b: i32, %out: i32):
      %term = "arith.{inner}i"(%a, %b) : (i32, i32) -> i32
      %new = "arith.{outer}i"(%out, %term) : (i32, i32) -> i32
      "linalg.yield"(%new) : (i32) -> ()
    }}) : ({", ".join(f.types.values())}) -> $"""
    f.output(body, f.define(f"{''.join(shapes[-1])}i32", text))
    assert not f.differing([out])


class Linalg(Function):
    def named(self, op, inputs, out, before="", after=""):
        operands = [self.input(type) for type in inputs.split()]
        if op.endswith("_q") or op.startswith("quantized"):
            operands += [self.scalar("i32", 3), self.scalar("i32", -5)]
        text = f"ins({self.typed(*operands)}) outs({self.typed(self.input(out))})"
        self.output(op, self.define(out, f"linalg.{op} {before} {text} {after or '-> $'}"))

    def scalar(self, type, value):
        name = self.define("!", f"arith.constant {value} : {type}")
        self.types[name] = type
        return name

    def loops(self, label, maps, kinds, inputs, outs, body):
        """`maps` are in terms of i, j and k. The body's arguments are %a, %b and so on."""
        loops = ", ".join("ijk"[: len(kinds)])
        maps = ", ".join(f"affine_map<({loops}) -> ({x})>" for x in maps.split(";"))
        kinds = ", ".join({"p": '"parallel"', "r": '"reduction"'}[kind] for kind in kinds)
        elements = [self.types[x][7:-1].split("x")[-1] for x in (*inputs, *outs)]
        block = ", ".join(f"%{x}: {type}" for x, type in zip("abcde", elements, strict=False))
        results = [self._new(self.types[out][7:-1]) for out in outs]
        self.lines.append(
            f"{', '.join(results)} = linalg.generic {{indexing_maps = [{maps}], iterator_types = "
            f"[{kinds}]}} ins({self.typed(*inputs)}) outs({self.typed(*outs)}) "
            f"{{ ^bb0({block}): {body} }} -> ({', '.join(map(self.types.get, outs))})"
        )
        for result in results:
            self.output(label, result)


WINDOWED = """
conv_1d_nwc_wcf conv_1d_ncw_fcw conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc conv_2d_nchw_fchw
conv_2d_nhwc_hwcf_q conv_2d_nhwc_fhwc_q conv_2d_nchw_fchw_q conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw
conv_2d_ngchw_gfchw_q conv_2d_nhwgc_gfhwc conv_2d_nhwgc_gfhwc_q conv_3d_ndhwc_dhwcf
conv_3d_ncdhw_fcdhw depthwise_conv_1d_nwc_wcm depthwise_conv_1d_ncw_cw depthwise_conv_2d_nchw_chw
depthwise_conv_2d_nhwc_hwc_q depthwise_conv_2d_nhwc_hwcm_q depthwise_conv_3d_ncdhw_cdhw
pooling_nhwc_sum pooling_nchw_max pooling_nhwc_min pooling_nhwc_max_unsigned pooling_ncw_sum
pooling_nwc_min_unsigned pooling_ndhwc_max
"""


def test_named_ops_agree_with_their_generic_forms(peer_command):
    f = Linalg()
    for op in WINDOWED.split():
        parts = op.split("_")
        image = next(part for part in parts if part[0] == "n")
        spatial = [letter for letter in image if letter in "dhw"]
        kernel = spatial if parts[0] == "pooling" else parts[parts.index(image) + 1]
        result = image.replace("c", "f") if parts[0] == "conv" else image + "m" * ("m" in kernel)
        steps = [[dict(zip("dhw", x, strict=True))[s] for s in spatial] for x in ("121", "112")]
        text = [f"dense<[{', '.join(x)}]> : tensor<{len(x)}xi64>" for x in steps]

        def shape(letters, **sizes):
            return "x".join(str(dict(n=2, c=3, f=4, g=2, m=2, **sizes)[x]) for x in letters)

        inputs = f"{shape(image, d=3, h=7, w=6)}xi8 {shape(kernel, d=2, h=3, w=2)}xi8"
        out = f"{shape(result, d=2, h=3, w=4)}xi32"
        f.named(op, inputs, out, f"{{strides = {text[0]}, dilations = {text[1]}}}")
    for op, a, b, out in [
        ("conv_2d", "4x5x", "2x3x", "3x3x"),
        ("dot", "3x", "3x", ""),
        ("matvec", "3x3x", "3x", "3x"),
        ("vecmat", "3x", "3x3x", "3x"),
        ("quantized_matmul", "3x3x", "3x3x", "3x3x"),
        ("mmt4d", *["2x2x2x2x"] * 3),
        ("batch_mmt4d", *["2x2x2x2x2x"] * 3),
        ("batch_matvec", "2x2x2x", "2x2x", "2x2x"),
        ("batch_vecmat", "2x2x", "2x2x2x", "2x2x"),
        ("batch_reduce_matmul", "2x2x2x", "2x2x2x", "2x2x"),
        ("quantized_batch_matmul", *["2x2x2x"] * 3),
    ]:
        f.named(op, f"{a}i8 {b}i8", f"{out}i32")
    f.named("transpose", "2x3x4xi8", "3x4x2xi8", after="permutation = [1, 2, 0]")
    f.named("broadcast", "3xi8", "2x3x3xi8", after="dimensions = [0, 2]")
    f.named("copy", "3xi8", "3xi32")
    text = f.text()
    command = [peer_command("iree-opt"), "--linalg-generalize-named-ops", "--mlir-print-op-generic"]
    generic = subprocess.run(command, input=text, capture_output=True, text=True)
    assert generic.stdout.count('"linalg.generic"') == len(f.labels), generic.stderr
    expected = qopt.run(parse_text(generic.stdout, "generic.mlir"), list(f.inputs.values()))
    assert not (wrong := f.differing(expected.values())), wrong


def reductions(f):
    for element in ("i8", "i16", "i64", "f16"):
        f.named("matmul", f"2x3x{element} 3x2x{element}", f"2x2x{element}", "")
    f.named("matmul", "2x3xi8 3x2xi8", "2x2xi32", "{cast = #linalg.type_fn<cast_unsigned>}")
    for op, element in [
        *product(["addi", "muli", "maxui", "minsi"], ["i16"]),
        *product(["ori", "andi"], ["i1"]),
        *product(["maxnumf", "minimumf"], ["f32"]),
        ("xori", "i8"),
    ]:
        body = f"(%a: {element}, %b: {element}) {{ %r = arith.{op} %a, %b : {element}\n"
        body += f"linalg.yield %r : {element} }}"
        f.named("reduce", f"2x8x2x{element}", f"8x{element}", after=f"dimensions = [0, 2] {body}")
    argmax = """%j = linalg.index 1 : index  %n = arith.index_cast %j : index to i32
        %m = arith.maximumf %a, %b : f32  %more = arith.cmpf ogt, %a, %b : f32
        %p = arith.select %more, %n, %c : i32  linalg.yield %m, %p : f32, i32"""
    outs = [f.input("5xf32", 0, 2), f.input("5xi32")]
    f.loops("argmax", "i, j; i; i", "pr", [f.input("5x7xf32", 0, 3)], outs, argmax)
    table = f.input("6x4xf32")
    gather = f"""%i = arith.index_cast %a : i32 to index  %j = linalg.index 1 : index
        %k = affine.apply affine_map<(d) -> (3 - d)>(%j)
        %r = tensor.extract {table}[%i, %k] : tensor<6x4xf32>  linalg.yield %r : f32"""
    f.loops("gather", "i; i, j", "pp", [f.input("5xi32", 0, 5)], [f.input("5x4xf32")], gather)
    scale = """%m = arith.constant 1500000001 : i32  %s = arith.constant 33 : i8
        %r = "tosa.apply_scale"(%a, %m, %s) <{rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>}>
        : (i32, i32, i8) -> i32  linalg.yield %r : i32"""
    f.loops("scale", "i; i", "p", [f.input("64xi32")], [f.input("64xi32")], scale)
    x, outs = f.input("3x4xi32"), [f.input("3x4xi32"), f.input("3xi32", 0, 0)]
    sums, total = f._new("3x4xi32"), f._new("3xi32")
    f.lines.append(
        f"{sums}, {total} = iree_linalg_ext.scan dimension(1) inclusive(true) ins({f.typed(x)}) "
        f"outs({f.typed(*outs)}) {{ ^bb0(%a: i32, %b: i32): %r = arith.addi %a, %b : i32 "
        "iree_linalg_ext.yield %r : i32 } -> tensor<3x4xi32>, tensor<3xi32>"
    )
    f.output("scan", sums)
    f.output("scan's total", total)
    x, empty = f.input("3x4xf32"), f.define("3x4xf32", "tensor.empty() : $")
    text = f"linalg.softmax dimension(1) ins({f.typed(x)}) outs({f.typed(empty)}) -> $"
    f.output("softmax~", f.define("3x4xf32", text))


def moves(f):
    x, part, fill = f.input("5x6xi32"), f.input("3xi32"), f.scalar("i32", -7)
    one, whole, row = f.scalar("index", 1), f.types[x], f.types[part]
    split = "[[0], [1, 2]] output_shape [5, 2, 3]"
    pad = f"tensor.pad {x} low[1, 0] high[0, 2] {{ ^bb0(%i: index, %j: index):"
    for type, text in [
        ("3xi32", f"tensor.extract_slice {x}[{one}, 1] [1, 3] [1, 2] : {whole} to $"),
        ("5x6xi32", f"tensor.insert_slice {part} into {x}[0, 4] [3, 1] [2, 1] : {row} into $"),
        ("6x8xi32", f"{pad} tensor.yield {fill} : i32 }} : {whole} to $"),
        ("5x12xi32", f"tensor.concat dim(1) {x}, {x} : ({whole}, {whole}) -> $"),
        ("30xi32", f"tensor.collapse_shape {x} [[0, 1]] : {whole} into $"),
        ("5x2x3xi32", f"tensor.expand_shape {x} {split} : {whole} into $"),
        ("2xi32", f"tensor.splat {fill} : $"),
        ("2xi32", f"tensor.from_elements {fill}, {f.scalar('i32', 4)} : $"),
    ]:
        f.output(text.split()[0], f.define(type, text))
    swapped = "inner_dims_pos = [1, 0] inner_tiles = [4, 2]"
    rotated = "outer_dims_perm = [1, 2, 0] inner_dims_pos = [2] inner_tiles = [4]"
    for op, source, tiles, type in [
        ("pack", "5x6xi32", f"padding_value({fill} : i32) {swapped}", "3x2x4x2xi32"),
        ("unpack", "3x2x4x2xi32", swapped, "5x6xi32"),
        ("pack", "2x3x8xi32", rotated, "3x2x2x4xi32"),
        ("unpack", "3x2x2x4xi32", rotated, "2x3x8xi32"),
    ]:
        x, empty = f.input(source), f.define(type, "tensor.empty() : $")
        f.output(op, f.define(type, f"linalg.{op} {x} {tiles} into {empty} : {f.types[x]} -> $"))


def affine_maps(f):
    """Eighths over these scales make ties, and the zero points are odd."""
    scale = f.define("3xf32", "arith.constant dense<[0.25, 0.015625, 0.3]> : $")
    zero = f.define("3xi8", "arith.constant dense<[3, -127, 101]> : $")
    whole, row = "affine_map<(i, j) -> (i, j)>", "affine_map<(i, j) -> (i)>"
    maps = f"indexing_maps = [{whole}, {row}, {row}, {whole}]"
    signed, unsigned = "quant_min = -127, quant_max = 127", "quant_min = 0, quant_max = 255"
    real, codes = f.input("3x32xf32"), f.input("3x32xi8")
    for op, x, type, limits in [
        ("quantize", real, "3x32xi8", signed),
        ("quantize", real, "3x32xi8", f"{unsigned}, storage_unsigned, zp_unsigned"),
        ("dequantize", codes, "3x32xf32", signed),
        ("dequantize", codes, "3x32xf32", f"{unsigned}, input_unsigned, zp_unsigned"),
    ]:
        empty = f.define(type, "tensor.empty() : $")
        text = f"<{maps}, {limits}> ins({f.typed(x, scale, zero)}) outs({f.typed(empty)}) -> $"
        f.output(f"{op} {limits}", f.define(type, f"iree_linalg_ext.{op}_affine {text}"))


@pytest.mark.parametrize("add", [reductions, moves, affine_maps])
def test_against_iree(add, peer_module):
    compiler, runtime = peer_module("iree.compiler"), peer_module("iree.runtime")
    add(f := Linalg())
    binary = compiler.compile_str(f.text(), extra_args=FLAGS)
    results = runtime.load_vm_flatbuffer(binary, driver="local-sync").main(*f.inputs.values())
    assert not (wrong := f.differing([x.to_host() for x in results])), wrong


def test_generate_and_insert(peer_command):
    peer_command("torch-mlir-opt")
    f, body = Linalg(), "%d = arith.subi %i, %j : index  tensor.yield %d : index"
    text = f"tensor.generate {{ ^bb0(%i: index, %j: index): {body} }} : $"
    x, one, two = f.define("2x3xindex", text), f.scalar("index", 1), f.scalar("index", 2)
    f.output("insert", f.define("2x3xindex", f"tensor.insert {two} into {x}[{one}, {two}] : $"))
    assert not f.differing([np.array([[0, -1, -2], [1, 0, 2]])])


def test_long_constants_of_odd_widths(peer_command):
    """The tool prints them as bytes."""
    peer_command("torch-mlir-opt")
    f, expected = Function(), []
    for width in (2, 4, 7, 24, 48):
        expected.append(values := f.draw("104xi64", -(2 ** (width - 1)), 2 ** (width - 1) - 1))
        text = f"arith.constant dense<{values.tolist()}> : $"
        f.output(f"i{width}", f.define(f"104xi{width}", text))
    expected.append(bits := f.draw("104xi1"))
    f.output("i1", f.define("104xi1", f"arith.constant dense<{bits.tolist()}> : $".lower()))
    assert not (wrong := f.differing(expected)), wrong
