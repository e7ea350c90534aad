"""Functions of many ops in MLIR's upstream dialects, so that one run of a peer checks them all."""

import re

import numpy as np

import qopt
from qopt.formats.mlir.reader import parse_text


def dtype_of(element):
    if element == "i1":
        return np.dtype(bool)
    kind, bits = re.fullmatch(r"(\D+)(\d+)", element).groups()
    name = {"f": "float", "i": "int", "ui": "uint"}[kind]
    return np.dtype(f"{name}{max(8, 1 << (int(bits) - 1).bit_length())}")


class Function:
    """A value is its name. A type is written as `2x3xi8`."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.types, self.inputs, self.lines, self.labels = {}, {}, [], {}

    def _new(self, type):
        name = f"%v{len(self.types)}"
        self.types[name] = type if type.startswith("!") else f"tensor<{type}>"
        return name

    def draw(self, type, low=None, high=None):
        """By default from an integer type's whole range. Floats are eighths, so sums are exact."""
        *shape, element = type.split("x")
        dtype, shape = dtype_of(element), tuple(map(int, shape))
        if dtype.kind == "f":
            return np.asarray(self.draw_between(shape, low, high, -32, 32) / 8, dtype)
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.draw_between(shape, low, high, *limits), dtype)

    def draw_between(self, shape, low, high, least, most):
        low, high = least if low is None else low, most if high is None else high
        return self.random.integers(low, high, shape, endpoint=True)

    def input(self, type, low=None, high=None, values=None):
        array = self.draw(type, low, high)
        if values is not None:
            array.flat[: len(values)] = values
        self.inputs[name := self._new(type)] = array
        return name

    def define(self, type, text):
        """In `text`, `$` is the result's type."""
        name = self._new(type)
        self.lines.append(f"{name} = {text.replace('$', self.types[name])}")
        return name

    def generic(self, op, operands, type, properties=""):
        signature = ", ".join(map(self.types.get, operands))
        properties = f"<{{{properties}}}>" if properties else ""
        return self.define(type, f'"{op}"({", ".join(operands)}) {properties} : ({signature}) -> $')

    def typed(self, *values):
        return f"{', '.join(values)} : {', '.join(map(self.types.get, values))}"

    def output(self, label, value):
        self.labels[value] = f"{len(self.labels)}: {label}"

    def text(self):
        arguments = ", ".join(f"{name}: {self.types[name]}" for name in self.inputs)
        results = ", ".join(map(self.types.get, self.labels))
        body = "\n".join([*self.lines, f"return {self.typed(*self.labels)}"])
        return f"func.func @main({arguments}) -> ({results}) {{\n{body}\n}}\n"

    def run(self):
        module = parse_text(self.text(), "cases.mlir")
        return list(qopt.run(module, list(self.inputs.values())).values())

    def differing(self, expected):
        """The outputs where qopt disagrees. A label that ends in `~` is of an inexact function."""
        wrong = []
        for label, ours, theirs in zip(self.labels.values(), self.run(), expected, strict=True):
            if ours.shape != theirs.shape:
                wrong.append(f"{label}: shape {ours.shape}, not {theirs.shape}")
                continue
            same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
            if label.endswith("~"):
                same |= np.isclose(ours, theirs, rtol=1e-5, atol=1e-6)
            if not same.all():
                wrong.append(f"{label}: {ours[~same][:4]}, not {theirs[~same][:4]}")
        return "\n".join(wrong)


def structured(f, loops, maps, inputs, outs, body, yielded):
    """A `linalg.generic` on one element type, in the generic form. Its arguments are a, b and c.

    A line of `body` has a result, an op, its operands and perhaps its properties.
    """
    operands, element = [*inputs, *outs], f.types[outs[0]][7:-1].split("x")[-1]

    def call(op, names, properties=""):
        listed = ", ".join(f"%{name}" for name in names.split())
        types = ", ".join(element for _ in names.split())
        return f'"{op}"({listed}) <{{{properties}}}> : ({types}) ->'

    maps = ", ".join(f"affine_map<({loops}) -> ({x})>" for x in maps.split(";"))
    results = [f._new(f.types[out][7:-1]) for out in outs]
    lines = [
        f'{", ".join(results)} = "linalg.generic"({", ".join(operands)})',
        f"<{{indexing_maps = [{maps}]}}> ({{",
        f"^bb0({', '.join(f'%{name}: {element}' for name in 'abc'[: len(operands)])}):",
        *(f"%{name} = {call(*rest)} {element}" for name, *rest in body),
        f"{call('linalg.yield', yielded)} () }})",
        f": ({', '.join(map(f.types.get, operands))}) -> ({', '.join(map(f.types.get, outs))})",
    ]
    f.lines.append("\n".join(lines))
    return results
