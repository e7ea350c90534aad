"""Running one program in both engines, on every instruction set that can be used here."""

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

import qopt
from qopt.dialects.onnx.constant import ConstantOp
from qopt.dialects.program import Port, body_ops, build_function, entry, output_ports
from qopt.dialects.tensors import tensor_type
from qopt.interpreter import Routine, bind_inputs
from qopt.interpreter.native import HOST, Engine, Processor
from qopt.interpreter.native.ir import Code
from qopt.interpreter.native.segments import Segment
from qopt.numerics.quantization import Quantization

BASELINE = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
AVX2 = BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma"}
AVX512 = AVX2 | {"f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"}
PROCESSORS = {"host": HOST} | {
    name: Processor("x86-64", frozenset(features))
    for name, features in {"portable": BASELINE, "avx2": AVX2, "avx512": AVX512}.items()
    if features <= HOST.features
}


class Emulated(Processor):
    """The tiles and the packing of AVX-512 VNNI, with its dot products in plain vector code."""

    lanes, has_vnni = 16, True


if HOST.lanes < 16:
    PROCESSORS["emulated-vnni"] = Emulated(HOST.name, HOST.features)
every_processor = pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)


@pytest.fixture(autouse=True, scope="module")
def emulate_missing_instructions():
    def sums(x, w, count):
        products = x.to(np.int32) * w.to(np.int32)
        first, *others = (
            products.pick([*range(start, x.type.lanes, count)]) for start in range(count)
        )
        return sum(others, first)

    def pack(a, b, dtype):
        """Each 16 bytes of the result come from those of `a`, and then of `b`."""
        lanes, limits = a.type.lanes, np.iinfo(dtype)
        order = np.arange(2 * lanes).reshape(2, 4, -1).swapaxes(0, 1).ravel().tolist()
        return a.pick(order, b).at_least(limits.min).at_most(limits.max).to(dtype)

    instructions = {
        "packssdw.512": lambda a, b: pack(a, b, np.int16),
        "packuswb.512": lambda a, b: pack(a, b, np.uint8),
        "mask.cvttps2dq.512": lambda x, *_: x.to(np.int32).where(
            x.call("fabs") < 2.0**31, -(2**31)
        ),
        "vpdpbusd.256": lambda total, x, w: total + sums(x, w, 4),
        "vpdpwssd.256": lambda total, x, w: total + sums(x, w, 2),
        "vpdpbusd.512": lambda total, x, w: total + sums(x, w, 4),
        "vpdpwssd.512": lambda total, x, w: total + sums(x, w, 2),
        "pmaddubs.w.512": lambda x, w: sums(x, w, 2).at_least(-32768).at_most(32767).to(np.int16),
    }

    def call(code, name, result, *arguments, real=Code.call):
        emulation = instructions.get(name.removeprefix("llvm.x86.avx512."))
        return emulation(*arguments) if emulation else real(code, name, result, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        # Where AVX-512 exists, its own instructions are what must be tested.
        if HOST.lanes < 16:
            patch.setattr(Code, "call", call)
        yield


def assert_identical(module, inputs, processor=HOST, threads=1):
    """Gives the routine, after two runs: the second reuses the first one's buffers."""
    function = entry(module)
    outputs = [port.value for port in output_ports(function)]
    routine = Routine(body_ops(function), outputs, scheduler=Engine(threads, processor))
    expected = qopt.Interpreter(module, "numpy").run(inputs).values()
    for _ in range(2):
        for got, wanted in zip(routine(bind_inputs(function, inputs)), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    return routine


def is_all_native(routine):
    stages = [stage for stage, _ in routine._steps]
    return all(isinstance(stage, Segment) for stage in stages) and not any(
        "run_in_numpy" in repr(action) for stage in stages for action in stage._planned[2]
    )


def program(inputs, build):
    body = Block(arg_types=[tensor_type(x.shape, x.dtype) for x in inputs])

    def emit(kind, *operands, type=None, **properties):
        operands = [emit(ConstantOp, value=x) if isinstance(x, np.ndarray) else x for x in operands]
        body.add_op(op := kind.of(operands, *[type] * bool(type), **properties))
        return op.result

    results = [Port(f"result{i}", value) for i, value in enumerate(build(emit, *body.args))]
    ports = [Port(f"arg{i}", value) for i, value in enumerate(body.args)]
    return ModuleOp([build_function("main", body, ports, results)])


def codes(random, shape, dtype):
    """Half of them extreme."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    extremes, others = random.choice([low, high], shape), random.integers(low, high + 1, shape)
    return np.asarray(np.where(random.random(shape) < 0.5, extremes, others), dtype)


def grid(random, dtype, scale):
    return Quantization(np.asarray(scale, np.float32), codes(random, (), dtype))
