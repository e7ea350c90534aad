"""Ways to damage a valid input. Each takes a `random.Random` and the input, and gives another."""

import contextlib
import io
import re
import zipfile

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import qopt
from qopt.dialects import new_context
from qopt.dialects.base import Op, declared_properties

SMALL = (-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 8, 16, 31, 32, 63, 64, 127, 128, -128, 255, 256)
HUGE = (20000, 2**30, 2**31 - 1, 2**31, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, -1.0, 0.5, 1e-45, 1e-30, 1e30, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan)
FLOAT_TEXTS = ("0.0", "-1.5", "1.0e-45", "1.0e-320", "1.0e30", "3.4e38", "1.0e308", "1.0e999")
ODD_NUMBERS = ("0x7FC00000", "0x7F800000", "0xFFF0000000000000", str(2**64), "9" * 5000)
ELEMENTS = "i1 si4 ui4 si8 ui8 i8 si16 ui16 si32 ui32 si64 ui64 f16 bf16 f32 f64 f8E4M3FN index"
VALUES = (
    *("true", "unit", '""', '"SAME_UPPER"', '"half_up"', "[]", "[[1]]", "{}", "f32", "@main"),
    *("dense<1> : tensor<0xsi32>", "dense<[1, 2]> : tensor<2x1xsi64>", "array<i32: 1, 0>"),
    *("dense<3> : tensor<1x1x1x1x1xsi8>", "dense<0.5> : tensor<1x1xf16>", "affine_map<(d) -> (d)>"),
)
WORDS = ("SAME_UPPER", "VALID", "half_up", "half_away", "linear", "cubic", "reflect", "wrap")
STRING = onnx.TensorProto.STRING
OPS = {op.name: op for op in new_context().loaded_ops if issubclass(op, Op)}
ONNX_OPS = sorted(name[5:] for name in OPS if name.startswith("onnx."))

NUMBER = r"(?<![\w%#.])-?\d+(?:\.\d*(?:[eE][-+]?\d+)?)?(?![\dx])"
DIMENSION = r"(?:(?<=tensor<)|(?<=[\d?]x))[\d?]+(?=x)"
ELEMENT = r"(?<=[x<, ])(?:[su]?i|b?f)\d+\b"
TOKEN = r'"[^"\n]*"|[%#!@]?[\w.]+|\S'


def integer(rng):
    return rng.choice(SMALL if rng.random() < 0.7 else HUGE)


def integers(rng):
    count = rng.choice((0, 1, 1, 2, 2, 3, 4, 4, 6, 20))
    return [integer(rng)] * count if rng.random() < 0.5 else [integer(rng) for _ in range(count)]


def damage_bytes(rng, data):
    at = rng.randrange(len(data) + 1)
    end, source = at + rng.choice((1, 1, 2, 8, 64)), rng.randrange(len(data) + 1)
    return rng.choice(
        (
            data[:at],
            data[:at] + data[end:],
            data[:at] + data[source : source + end - at] + data[at:],
            data[:at] + b"\xff" * (end - at) + data[end:],
            *[data[:at] + rng.randbytes(1) + data[at + 1 :]] * 4,
        )
    )


# Text


def _replace(rng, text, pattern, new, everywhere=False):
    """One match, or all that are spelled like it, becomes `new` or else another match."""
    if not (found := list(re.finditer(pattern, text))):
        return text
    old = rng.choice(found)
    new = rng.choice(found)[0] if new is None else new(old[0]) if callable(new) else new
    if everywhere:
        return re.sub(pattern, lambda match: new if match[0] == old[0] else match[0], text)
    return text[: old.start()] + new + text[old.end() :]


def _number_text(rng, old):
    if rng.random() < 0.1:
        return rng.choice(ODD_NUMBERS + FLOAT_TEXTS)
    return rng.choice(FLOAT_TEXTS) if "." in old else str(integer(rng))


def _nested(rng, old):
    pairs = ("[ ]", "( )", "{a= }", "tensor< >", "tuple< >", "seq( )", "loc( )", "- 1", "(1+ )")
    (before, after), depth = rng.choice(pairs).split(), rng.choice((2, 40, 5000))
    return before * depth + old + after * depth


def damage_text(rng, text):
    pattern, new = rng.choice(
        (
            *[(NUMBER, lambda old: _number_text(rng, old))] * 6,
            (r"\[[-\d, ?]*\]", str(integers(rng))),
            (r'"[^"\n]*"', None),
            (TOKEN, None),
            (TOKEN, rng.choice(("", *VALUES))),
            (TOKEN, lambda old: _nested(rng, old)),
            (r"(?m)^.*\n", rng.choice(("", None))),
        )
    )
    return _replace(rng, text, pattern, new, rng.random() < 0.2)


def _with_property(rng, head):
    """`head` reaches from an op's name to its first property."""
    if not (kind := OPS.get(head.partition("(")[0])) or not declared_properties(kind):
        return head
    name, declared = rng.choice(list(declared_properties(kind).items()))
    for _ in range(10):  # Mostly a value of the right type, which gets further.
        number = rng.choice((integer(rng), rng.choice(FLOATS)))
        array = np.full(rng.choices((0, 1, 1, 1, 2, 3), k=rng.randrange(4)), number)
        word = rng.choice(WORDS)
        with contextlib.suppress(qopt.Error, TypeError, ValueError, AttributeError, OverflowError):
            value = declared.encode(rng.choice((number, integers(rng), array, word, True)))
            break
    else:
        value = rng.choice(VALUES)
    entry = f"{name} = {value}"
    return f"{head}{entry}, " if head.endswith("{") else f"{head}{{{entry}}} "


def _made_dynamic(text):
    """Results of any size let a changed op pass the verifier and reach its kernel."""
    results = r"(?m)^(?!.*Constant)(?:.* = .*\(%.*|.*return .*): (.*)|-> (.*)"

    def loosen(line):
        start = line.start(line.lastindex) - line.start()
        return line[0][:start] + re.sub(DIMENSION, "?", line[0][start:])

    return re.sub(results, loosen, text)


def damage_mlir(rng, text):
    if rng.random() < 0.4:
        text = _made_dynamic(text)
    if rng.random() < 0.2:
        return damage_text(rng, text)
    pattern, new = rng.choice(
        (
            (DIMENSION, rng.choice(("?", "0", "1", "1x1", str(integer(rng))))),
            *[(NUMBER, lambda old: _number_text(rng, old))] * 4,
            (r"tensor<[^<>]*>", None),
            (ELEMENT, rng.choice(ELEMENTS.split())),
            (r"%[\w.]+(?=[,)])", None),
            (r"%[\w.]+(?=[,)])", rng.choice(("none", None))),
            (r"(?<=[{ ])\w+ = (\[[^\]]*\]|[^,{}<]*), ", ""),
            (r"(?:onnx|qint|torch)\.[\w.]+(?=\()", rng.choice(list(OPS))),
            (r"torch\.aten\.[\w.]+", None),
            *[(r"(?<= )\w++\.[\w.]++\(%[^()]*\) \{?", lambda head: _with_property(rng, head))] * 5,
        )
    )
    return _replace(rng, text, pattern, new, pattern in (DIMENSION, ELEMENT) and rng.random() < 0.7)


# ONNX


def _element_type(rng):
    return rng.choice([code for code in onnx.TensorProto.DataType.values()[1:] if code != STRING])


def _attribute(rng, model, node):
    schema = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    kinds = {name: int(a.type) for name, a in schema.items()}
    name, kind = rng.choice(sorted((kinds | {a.name: a.type for a in node.attribute}).items()))
    values = {
        AttributeProto.INT: integer(rng),
        AttributeProto.INTS: integers(rng),
        AttributeProto.FLOAT: rng.choice(FLOATS),
        AttributeProto.FLOATS: rng.choices(FLOATS, k=rng.randrange(4)),
        AttributeProto.STRING: rng.choice((b"", b"\xff", *WORDS)),
        AttributeProto.TENSOR: numpy_helper.from_array(np.array(integers(rng))),
    }
    if kind not in values or rng.random() < 0.1:
        kind = rng.choice(list(values))
    kept = [a for a in node.attribute if a.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, values[kind], attr_type=kind)])


def _operands(rng, model, node):
    names = ["", *(name for other in model.graph.node for name in other.input)]
    slots = node.input if rng.random() < 0.8 else node.output
    match rng.randrange(4):
        case 0:
            slots[:] = rng.sample(list(slots), len(slots))
        case 1:
            slots.pop()
        case 2:
            slots.append(rng.choice(names) if slots is node.input else "extra")
        case _:
            slots[rng.randrange(len(slots))] = rng.choice(names)


def _constant(rng, model, node):
    tensor = rng.choice(model.graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    number = rng.choice(FLOATS) if values.dtype.kind == "f" else integer(rng)
    match rng.randrange(5):
        case 0:
            values = values.astype(helper.tensor_dtype_to_np_dtype(_element_type(rng)))
        case 1:
            values = np.resize(values, rng.choices((0, 1, 1, 2, 3), k=rng.randrange(5)))
        case 2:
            values[...] = np.array(number).astype(values.dtype)
        case _:
            values.flat[rng.randrange(values.size)] = np.array(number).astype(values.dtype)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _port(rng, model, node):
    type = rng.choice([*model.graph.input, *model.graph.input, *model.graph.output]).type
    dims = type.tensor_type.shape.dim
    match rng.randrange(6):
        case 0:
            type.tensor_type.elem_type = _element_type(rng)
        case 1:
            dims.add(dim_value=rng.randrange(3))
        case 2:
            del dims[rng.choice((0, -1)) :]
        case 3:
            rng.choice(dims).dim_param = "n"
        case _:
            rng.choice(dims).dim_value = rng.choice((0, 1, integer(rng)))


def _op_type(rng, model, node):
    node.op_type = rng.choice(ONNX_OPS)
    node.ClearField("attribute")


def _opset(rng, model, node):
    rng.choice(model.opset_import).version = rng.randrange(26)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(child)


def _any_field(rng, model, node=None):
    message = rng.choice(list(_messages(model)))
    field = rng.choice(message.DESCRIPTOR.fields)
    old = getattr(message, field.name)
    if field.message_type and hasattr(old, "add"):
        old.append(rng.choice(old)) if old else old.add()
    elif field.message_type:
        old.SetInParent()
    elif hasattr(old, "extend"):
        old[:] = integers(rng)
    else:
        setattr(message, field.name, type(old)(abs(integer(rng)) % 1000))


def damage_model(rng, model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    if rng.random() < 0.7:
        for output in copy.graph.output:
            output.ClearField("type")
    changes = (*[_attribute, _constant, _port] * 3, _operands, _op_type, _opset, *[_any_field] * 2)
    for _ in range(10):
        # A change may not suit this model, which then gets another.
        with (
            contextlib.suppress(LookupError, NotImplementedError, TypeError, ValueError),
            np.errstate(all="ignore"),
        ):
            rng.choice(changes)(rng, copy, rng.choice(copy.graph.node))
            break
    return copy


# Tensors


def damage_tensor(rng, values, suffix):
    """The bytes of a file with this suffix, which held `values`."""
    if suffix == ".pb":
        tensor = numpy_helper.from_array(values)
        with contextlib.suppress(TypeError, ValueError):
            _any_field(rng, tensor)
        return tensor.SerializeToString()
    if suffix == ".bin":
        return damage_bytes(rng, values.tobytes())
    header = {"descr": values.dtype.str, "fortran_order": False, "shape": values.shape}
    header |= rng.choice(
        (
            {},
            {"descr": rng.choice(("O", ">f4", "<f2", "<f16", "?", "<U1", "V0", "c8", "(2,)i1"))},
            {"fortran_order": True},
            {"shape": tuple(integers(rng))},
            {"shape": (integer(rng), *values.shape[1:])},
        )
    )
    text = (damage_text(rng, str(header)) if rng.random() < 0.2 else str(header)).encode()
    data = b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text + values.tobytes()
    if suffix == ".npy":
        return data
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        member = zipfile.ZipInfo(rng.choice(("x.npy", "arr_0.npy", "../x", "x/")))
        archive.writestr(member, data, rng.choice((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)))
    return stream.getvalue()
