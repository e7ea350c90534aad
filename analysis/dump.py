"""Golden vectors: everything that each integer op reads and writes. See docs/dumps.md."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects import qint
from ..dialects.base import Op, declared_properties
from ..dialects.locations import label, source_name
from ..dialects.program import body_ops, entry, output_ports
from ..dialects.tensors import CODES, dtype_of
from ..errors import Error
from ..formats.data.tensors import numpy_dtype
from ..interpreter import Inputs, bind_inputs
from ..interpreter.registry import Kernel
from ..interpreter.routine import Routine, Step
from ..numerics.arrays import Array, bit_width, integer_range, is_float
from ..passes.rewriting import UNVERIFIED
from ..text import printable

_FORMAT, _VERSION, _MANIFEST = "qopt-dump", 1, "manifest.json"


def dump(lowered: ModuleOp, inputs: Inputs, target: str, folder: str) -> dict[str, Array]:
    """Run the module and give its outputs. The files appear in `folder` once all are complete."""
    function, root = entry(lowered), Path(folder)
    given, ports = bind_inputs(function, inputs), output_ports(function)
    try:
        _check_is_ours(root / _MANIFEST)
        root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".qopt-", dir=root) as draft:
            recorder = _Recorder(Path(draft))
            results = Routine(body_ops(function), [x.value for x in ports], recorder.engine)(given)
            header = {"format": _FORMAT, "version": _VERSION, "target": target}
            text = json.dumps(header | {"layers": recorder.layers}, indent=1)
            Path(draft, _MANIFEST).write_bytes(f"{text}\n".encode())
            # An old manifest must never describe new files.
            (root / _MANIFEST).unlink(missing_ok=True)
            for file in [*Path(draft).glob("*/*"), Path(draft, _MANIFEST)]:
                destination = root / file.relative_to(draft)
                destination.parent.mkdir(exist_ok=True)
                file.replace(destination)
    except OSError as error:
        raise Error(f"{printable(folder, 1000)}: cannot write: {error.strerror or error}") from None
    return {port.name: np.array(x, order="C") for port, x in zip(ports, results, strict=True)}


def _check_is_ours(manifest: Path) -> None:
    with suppress(ValueError, TypeError, KeyError):
        if not manifest.exists() or json.loads(manifest.read_bytes())["format"] == _FORMAT:
            return
    raise Error(f"{printable(str(manifest), 1000)}: it is not from a dump; choose another folder")


def _bits(values: Array) -> int:
    return 8 * values.itemsize if values.dtype.kind in "fb" else bit_width(values.dtype)


def _hex_lines(values: Array, bits: int) -> str:
    """One word a line in row-major order: two's complement, or a float's IEEE bits."""
    words = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    if bits < 8:
        return "".join(f"{word & 2**bits - 1:x}\n" for word in words.ravel().tolist())
    digits = words.astype(f">u{values.itemsize}").tobytes().hex("\n", values.itemsize)
    return digits + "\n" * bool(digits)


def _settings(op: Op) -> dict[str, Any]:
    """The op's properties, with the defaults spelled out."""
    settings = {name: getattr(op, name) for name in declared_properties(type(op))}
    defaults: dict[str, Any] = {}
    if isinstance(op, qint.Rounded):
        low, high = np.array(integer_range(dtype_of(op.result)), dtype_of(op.result))
        defaults = {"min": np.asarray(low), "max": np.asarray(high)}
        settings["zero_point"] = op.zero_point.astype(dtype_of(op.result))
    elif isinstance(op, qint.Accumulating):
        defaults = {"bits": bit_width(dtype_of(op.result))}
        like = {"x_zero_point": op.x, "w_zero_point": op.w, "bias": op.result}
        settings |= {k: np.zeros((), dtype_of(v)) for k, v in like.items() if not getattr(op, k)}
    if isinstance(op, qint.ConvOp):
        rank = len(op.operand_shapes()[0]) - 2
        settings |= {name: settings[name] or [1] * rank for name in ("strides", "dilations")}
    return settings | {name: value for name, value in defaults.items() if settings[name] is None}


def _roles(op: Op) -> list[str]:
    """A name for each of the op's inputs, and then for each result."""
    names = [name for name, _ in op.get_irdl_definition().operands]
    if len(names) != len(op.inputs):
        names = [f"x{index}" for index in range(len(op.inputs))]
    first = "accumulator" if isinstance(op, qint.Accumulating | qint.MulOp) else "output"
    return [*names, first, *(f"output{index}" for index in range(1, len(op.results)))]


class _Recorder:
    """Writes each op's tensors as it runs. Neighbouring ops from one source node form a layer."""

    def __init__(self, root: Path) -> None:
        self.layers: list[dict[str, Any]] = []
        self._root, self._folder = root, ""
        self._previous: Op | None = None
        self._written: dict[SSAValue, dict[str, Any]] = {}

    def engine(self, op: Op) -> Kernel:
        step = Step(op)
        has_codes = any(CODES.accepts(dtype_of(value)) for value in (*op.operands, *op.results))
        # A `torch` op is left only where it stays float.
        is_recorded = op.dialect_name() == "qint" or (has_codes and op.dialect_name() != "torch")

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
            self.layers.append({"name": label(op), "ops": []})
            self._written = {}
        self._previous, ops = op, self.layers[-1]["ops"]
        prefix = f"{self._folder}/{len(ops)}_{op.name.partition('.')[2]}_"
        tensors: dict[str, Any] = {}
        for role, value, array in zip(_roles(op), [*op.inputs, *op.results], arrays, strict=True):
            if value is not None and array is not None:
                if value not in self._written:
                    self._written[value] = self._write(prefix + role, array)
                tensors[role] = self._written[value]
        settings: dict[str, Any] = {}
        for name, setting in _settings(op).items():
            if hasattr(setting, "shape"):
                tensors[name] = self._write(prefix + name, setting)
            elif setting is not None:
                settings[name] = setting
        is_known = UNVERIFIED not in op.attributes
        ops.append({"op": op.name, "verified": is_known, "settings": settings, "tensors": tensors})

    def _write(self, stem: str, values: Array) -> dict[str, Any]:
        plain = values.astype(numpy_dtype(values.dtype), order="C")
        bits = _bits(plain if is_float(values.dtype) else values)
        files = {"npy": f"{stem}.npy", "hex": f"{stem}.hex"}
        np.save(self._root / files["npy"], plain)
        (self._root / files["hex"]).write_bytes(_hex_lines(plain, bits).encode())
        return {"dtype": plain.dtype.name, "bits": bits, "shape": plain.shape, **files}
