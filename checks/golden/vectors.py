"""Golden vectors: everything that each integer op reads and writes. See docs/dumps.md."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue

from ...analysis.inputs.directed.lowered import DirectedRun
from ...dialects import qint, torch
from ...dialects.base import Op, declared_properties
from ...dialects.containers import is_container
from ...dialects.interfaces import Pools
from ...dialects.locations import label, source_name
from ...dialects.onnx.constant import ConstantOp
from ...dialects.program import all_ops, body_ops, entry, output_ports
from ...dialects.shared import Convolution, Windowed
from ...dialects.tensors import CODES, dtype_of
from ...errors import Error
from ...formats.data.tensors import numpy_dtype
from ...formats.folders import ResultsFolder
from ...interpreter import Inputs, bind_inputs
from ...interpreter.registry import Kernel
from ...interpreter.routine import Routine, Step
from ...numerics.accumulators import signed_range
from ...numerics.arrays import Array, bit_width, integer_range, is_float
from ...numerics.quantization import Quantization
from ...numerics.targets import Target, find_target
from ...passes.rewriting import UNVERIFIED
from .header import write_header

_FORMAT, _VERSION, _MANIFEST = "qopt-dump", 1, "manifest.json"
_HEADER = "qopt_dump.h"


def dump(
    lowered: ModuleOp,
    inputs: Inputs,
    target: str,
    folder: str,
    declared_widths: bool = False,
    c_header: bool = False,
    directed: Iterable[DirectedRun] = (),
) -> dict[str, Array]:
    """Run the module and give its outputs. The files appear in `folder` once all are complete."""
    function = entry(lowered)
    if not any(map(_is_integer_op, body_ops(function))):
        raise Error(f"there is nothing to dump: {_why_no_integers(lowered)}")
    given, ports = bind_inputs(function, inputs), output_ports(function)
    with dump_folder(folder).replaced() as draft:
        recorder = _Recorder(draft, find_target(target) if declared_widths else None)
        results = Routine(body_ops(function), [x.value for x in ports], recorder.engine)(given)
        for number, piece, values in directed:
            recorder.start_directed(number)
            piece.run(values, engine=recorder.engine)
        header = {"format": _FORMAT, "version": _VERSION, "target": target}
        if c_header:
            header["header"] = _HEADER
            write_header(draft / _HEADER, recorder.layers)
        text = json.dumps(header | {"layers": recorder.layers}, indent=1)
        (draft / _MANIFEST).write_bytes(f"{text}\n".encode())
    return {port.name: np.array(x, order="C") for port, x in zip(ports, results, strict=True)}


def dump_folder(path: str) -> ResultsFolder:
    return ResultsFolder(path, "dump", [_MANIFEST], _files_of_a_dump)


def _files_of_a_dump(root: Path) -> list[Path]:
    with suppress(OSError, ValueError, TypeError, KeyError):
        if json.loads((root / _MANIFEST).read_bytes())["format"] == _FORMAT:
            tensors = "[0-9][0-9][0-9][0-9]*/[0-9]*_*"
            saved = [*root.glob(f"{tensors}.npy"), *root.glob(f"{tensors}.hex")]
            return [root / _MANIFEST, root / _HEADER, *saved]
    return []


def _is_integer_op(op: Op) -> bool:
    has_codes = any(CODES.accepts(dtype_of(value)) for value in (*op.operands, *op.results))
    if isinstance(op, ConstantOp):
        return False
    # A `torch` op is left only where it stays float.
    return op.dialect_name() == "qint" or (has_codes and op.dialect_name() != "torch")


def _why_no_integers(lowered: ModuleOp) -> str:
    if any(map(_is_integer_op, all_ops(lowered))):
        return "the integer ops are all inside control flow or other functions"
    return "no op of the lowered model works on integer codes"


def _mark(op: Op) -> str | None:
    """Why the op, or one in its bodies, may differ from the back end."""
    marks = (inner.attributes.get(UNVERIFIED) for inner in op.walk())
    return next((mark.data for mark in marks if isinstance(mark, StringAttr)), None)


def _bits(values: Array) -> int:
    return 8 * values.itemsize if values.dtype.kind in "fb" else bit_width(values.dtype)


def _hex_lines(values: Array, bits: int) -> str:
    """One word a line in row-major order: two's complement, or a float's IEEE bits."""
    words = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    if bits != 8 * values.itemsize:
        whole = (values if values.dtype.kind == "i" else words).ravel().tolist()
        return "".join(f"{word & 2**bits - 1:0{-(-bits // 4)}x}\n" for word in whole)
    digits = words.astype(f">u{values.itemsize}").tobytes().hex("\n", values.itemsize)
    return f"{digits}\n" if digits else ""


def _declared_word(target: Target, op: Op, role: str, values: Array) -> tuple[int, bool] | None:
    """The target's width for this tensor and whether it has a sign, if the values fit that."""
    if op.dialect_name() != "qint" or values.dtype.kind not in "iu":
        return None
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    is_sum = role in ("accumulator", "output") and not CODES.accepts(values.dtype)
    if role.endswith("multiplier"):
        bits, signed = target.multiplier_bits + (low < 0), low < 0
    elif role == "shift" and target.max_shift is not None:
        bits, signed = max(target.max_shift.bit_length(), 1), False
    elif role == "bias" or is_sum:
        bits, signed = (role == "bias" and target.bias_bits) or target.accumulator_bits, True
    else:
        return None
    least, most = signed_range(bits) if signed else (0, 2**bits - 1)
    return (bits, signed) if least <= low and high <= most else None


def _settings(op: Op, operands: Mapping[str, Any]) -> dict[str, Any]:
    """The op's properties, with the defaults spelled out."""
    settings = {name: prop.read(op) for name, prop in declared_properties(type(op)).items()}
    defaults: dict[str, Any] = {}
    if isinstance(op, qint.Rounded):
        low, high = np.array(integer_range(dtype_of(op.result)), dtype_of(op.result))
        defaults = {"min": np.asarray(low), "max": np.asarray(high)}
        settings["zero_point"] = op.zero_point.astype(dtype_of(op.result))
    elif isinstance(op, qint.Accumulating):
        defaults = {"bits": bit_width(dtype_of(op.result))}
        like = {"x_zero_point": op.x, "w_zero_point": op.w, "bias": op.result}
        omitted = (name for name in like if operands[name] is None)
        settings |= {name: np.zeros((), dtype_of(like[name])) for name in omitted}
    if isinstance(op, Windowed):
        settings |= _resolved_window(op, operands)
    for name, grid in [(k, v) for k, v in settings.items() if isinstance(v, Quantization)]:
        prefix = name.removesuffix("quant")
        settings[name] = None
        settings |= {f"{prefix}scale": grid.scale, f"{prefix}zero_point": grid.zero_point}
    if isinstance(op, torch.Fused):  # JSON has no infinity.
        settings |= {name: None for name in ("min", "max") if np.isinf(settings[name])}
    return settings | {name: value for name, value in defaults.items() if settings[name] is None}


def _resolved_window(op: Windowed, operands: Mapping[str, Any]) -> dict[str, Any]:
    """The window's settings for this image, with all that implies padding turned into `pads`."""
    image = operands["x"].shape
    sizes = tuple(image[axis] for axis in op.image_axes()) if isinstance(op, Pools) else image[2:]
    kernel = operands["w"].shape[2:] if isinstance(op, Convolution) else op.kernel_shape
    if not kernel:
        return {}
    window = op.window
    axes = window.axes(sizes, tuple(kernel))
    after = [axis.after for axis in axes]
    settings: dict[str, Any] = {}
    if window.transposed:  # An `output_shape` may ask for more than the windows cover.
        extra = window.output_padding or (0,) * len(axes)
        longer = [more + max(-pad, 0) for more, pad in zip(extra, after, strict=True)]
        settings = {"output_shape": [], "output_padding": longer}
    elif window.ceil_mode and not (isinstance(op, Pools) and op.counts_padding()):
        after = [axis.reach - axis.before - axis.size for axis in axes]
        settings = {"ceil_mode": False}
    return settings | {
        "auto_pad": "NOTSET",
        "pads": [axis.before for axis in axes] + [max(pad, 0) for pad in after],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
    }


def _roles(op: Op) -> list[str]:
    """A name for each of the op's inputs, and then for each result."""
    names = [name for name, _ in op.get_irdl_definition().operands]
    if len(names) != len(op.inputs):
        names = [f"x{index}" for index in range(len(op.inputs))]
    first = "accumulator" if isinstance(op, qint.Accumulating | qint.MulOp) else "output"
    return [*names, first, *(f"output{index}" for index in range(1, len(op.results)))]


class _Recorder:
    """Writes each op's tensors as it runs. Neighbouring ops from one source node form a layer."""

    def __init__(self, root: Path, widths: Target | None) -> None:
        self._widths = widths
        self.layers: list[dict[str, Any]] = []
        self._root, self._folder = root, ""
        self._mark: dict[str, int] = {}
        self._previous: Op | None = None
        self._written: dict[SSAValue, dict[str, Any]] = {}

    def start_directed(self, number: int) -> None:
        self._previous, self._mark = None, {"directed": number}

    def engine(self, op: Op) -> Kernel:
        step = Step(op)
        is_recorded = _is_integer_op(op) or _mark(op)

        def run(*operands: Array | None) -> Any:
            results = step(operands)
            if is_recorded:
                self._record(op, [*operands, *results])
            return tuple(results)

        return run

    def _continues_layer(self, op: Op) -> bool:
        if self._previous is None or self._previous.location != op.location:
            return False
        return bool(source_name(op)) or any(x.owner is self._previous for x in op.operands)

    def _record(self, op: Op, arrays: Sequence[Array | None]) -> None:
        if not self._continues_layer(op):
            words = re.findall("[A-Za-z0-9]+", source_name(op) or op.name)
            self._folder = "_".join([f"{len(self.layers):04}", *words])[:64]
            (self._root / self._folder).mkdir()
            self.layers.append({"name": label(op), **self._mark, "ops": []})
            self._written = {}
        self._previous, ops = op, self.layers[-1]["ops"]
        prefix = f"{self._folder}/{len(ops)}_{op.name.partition('.')[2]}_"
        tensors: dict[str, Any] = {}
        for role, value, array in zip(_roles(op), [*op.inputs, *op.results], arrays, strict=True):
            if value is not None and array is not None and not is_container(value):
                if value not in self._written:
                    self._written[value] = self._write(op, prefix, role, array)
                tensors[role] = self._written[value]
        settings: dict[str, Any] = {}
        for name, setting in _settings(op, dict(zip(_roles(op), arrays, strict=True))).items():
            if isinstance(setting, np.ndarray):
                tensors[name] = self._write(op, prefix, name, cast(Array, setting))
            elif setting is not None:
                settings[name] = setting
        trust = {"verified": False, "reason": why} if (why := _mark(op)) else {"verified": True}
        ops.append({"op": op.name, **trust, "settings": settings, "tensors": tensors})

    def _write(self, op: Op, prefix: str, role: str, values: Array) -> dict[str, Any]:
        plain = values.astype(numpy_dtype(values.dtype), order="C")
        bits = _bits(plain if is_float(values.dtype) else values)
        sign: dict[str, bool] = {}
        if self._widths:
            word = _declared_word(self._widths, op, role, plain)
            bits, sign["signed"] = word or (bits, plain.dtype.kind in "if")
        files = {"npy": f"{prefix}{role}.npy", "hex": f"{prefix}{role}.hex"}
        np.save(self._root / files["npy"], plain)
        (self._root / files["hex"]).write_bytes(_hex_lines(plain, bits).encode())
        return {"dtype": plain.dtype.name, "bits": bits, **sign, "shape": plain.shape, **files}
