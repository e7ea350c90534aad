"""Reading a TorchScript graph, which is also the way in for eager and FX quantized modules.

PyTorch executes each node on the example inputs as it is read. That settles sizes, branches and
memory layouts, and shows whether the translated result has PyTorch's type and parameters.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects.locations import location
from ...dialects.program import Port, verify
from ...dialects.tensors import dtype_of, shape_of, tensor_type
from ...errors import Error
from ...numerics.arrays import Array, along, format_shape
from ...numerics.quantization import Quantization
from ..onnx.importer import Importer, Problems
from .failures import Stop, pytorch_errors
from .quantized import (
    Packed,
    Quantized,
    QuantizedTranslator,
    codes_of,
    conv_geometry,
    quantization,
    supports,
)

_jit: Any = torch.jit

# The results of these do not depend on the elements of a tensor.
_FOLDED = {
    *("size", "dim", "numel", "q_scale", "q_zero_point", "is_quantized", "dtype", "device"),
    *("shape", "is_floating_point", "is_nested", "is_cuda"),
}


def _on_containers(kind: str, overload: str, args: list[Any]) -> Sequence[Any] | None:
    """The results of a node that Python cannot call as an op, or whose op would copy a list."""
    match kind:
        case "prim::ListConstruct" | "prim::TupleConstruct":
            return [args]
        case "prim::DictConstruct":
            return [dict(zip(args[::2], args[1::2], strict=True))]
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return args[0]
        case "prim::TupleIndex" | "aten::__getitem__":
            return [args[0][args[1]]]
        case "aten::slice" if overload == "t":
            return [args[0][slice(*args[1:])]]
        case "aten::add" if overload == "t":
            return [args[0] + args[1]]
        case "aten::append":
            args[0].append(args[1])
            return args[:1]
        case "aten::list":
            return [list(args[0])]
        case "aten::len":
            return [len(args[0])]
        case "aten::__is__" | "aten::__isnot__":
            return [(args[0] is args[1]) == (kind == "aten::__is__")]
        case "aten::format":
            return [args[0].format(*args[1:])]
        case "prim::unchecked_cast":
            return args
        case "prim::Uninitialized":
            return [None]
        case "aten::warn":
            return []
        case _:
            return None


def import_module(model: Any, examples: Sequence[Any], file: str) -> ModuleOp:
    # Version counters, by which changes in place are noticed, stand still in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        if not isinstance(model, _jit.ScriptModule):
            with pytorch_errors(f"{file}: PyTorch cannot trace the model"):
                inputs = tuple(example.clone() for example in examples)
                model = _jit.trace(_copy(model), inputs, check_trace=False, strict=False)
        return _Reader(model, file).read([example.clone() for example in examples])


def input_names(model: Any) -> list[str]:
    return [argument.name for argument in model.forward.schema.arguments[1:]]


def recorded_inputs(model: Any) -> list[Any]:
    """Zeros of the types that a saved trace was made with, or nothing if one is not known."""
    types = [value.type() for value in model.graph.inputs()][1:]
    if not all(type.kind() == "TensorType" and type.sizes() is not None for type in types):
        return []
    return [torch.zeros(type.sizes(), dtype=type.dtype()) for type in types]


def is_suited(model: Any, examples: Sequence[Any]) -> bool:
    """Whether the model is scripted or has quantized tensors: `torch.export` follows neither."""

    def quantizes(layer: Any) -> bool:
        if isinstance(layer, _jit.ScriptModule):
            return True
        if isinstance(layer, torch.fx.GraphModule):
            return any(node.target is torch.quantize_per_tensor for node in layer.graph.nodes)
        homes = [kind.__module__ for kind in type(layer).__mro__]
        return "torch.ao.nn.quantized.modules" in homes or hasattr(layer, "_packed_params")

    return any(map(quantizes, model.modules())) or any(t.is_quantized for t in _tensors(examples))


def _copy(model: Any) -> Any:
    """Running a model may change it. Packed layers are shared, as a copy would repack them."""
    packed = {id(layer): layer for layer in model.modules() if hasattr(layer, "_packed_params")}
    return copy.deepcopy(model, packed)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in cast(Sequence[Any], value):
            yield from _tensors(item)


def _array(tensor: Any) -> Array:
    """The elements of a tensor, or the codes of a quantized one."""
    with pytorch_errors(f"a tensor of {tensor.dtype} cannot be read"):
        return (tensor.int_repr() if tensor.is_quantized else tensor).numpy(force=True)


def _quantization(tensor: Any) -> Quantization:
    dtype = _array(tensor).dtype
    if tensor.qscheme() == torch.per_tensor_affine:
        return quantization(tensor.q_scale(), tensor.q_zero_point(), dtype)
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    quant = quantization(_array(scales), _array(zero_points), dtype)
    return quant.map(lambda values: along(values, tensor.q_per_channel_axis(), tensor.dim()))


def _unpack(packed: Any, rank: int) -> Packed:
    """`rank` is the input's. PyTorch packs a 1-D convolution as a 2-D one of height 1."""
    ops: Any = torch.ops.quantized
    is_conv = packed._has_method("stride")
    with pytorch_errors("PyTorch cannot unpack its weights"):
        tensor, bias = packed.unpack() if is_conv else ops.linear_unpack(packed)
    weight, quant, geometry = _array(tensor), _quantization(tensor), dict[str, Any]()
    if is_conv:
        lists = packed.stride(), packed.padding(), packed.dilation(), packed.output_padding()
        stride, padding, dilation, output_padding = (values[2 - rank :] for values in lists)
        transposed, groups = packed.transpose(), packed.groups()
        geometry = conv_geometry(stride, padding, dilation, transposed, output_padding, groups)
        weight = weight.reshape(*weight.shape[:2], *weight.shape[2 - rank :])
        if quant.scale.ndim:
            quant = quant.map(lambda values: along(values.ravel(), 0, rank))
            geometry |= {"per_output": True} if transposed else {}
    return Packed(weight, quant, None if bias is None else _array(bias), geometry)


def _is_channels_last(tensor: Any) -> bool:
    return tensor.dim() > 2 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def _check_result(tensor: Any, value: SSAValue | Quantized) -> None:
    codes, expected = codes_of(value), _array(tensor)
    if (shape_of(codes), dtype_of(codes)) != (expected.shape, expected.dtype):
        theirs = f"{expected.dtype} of shape {format_shape(expected.shape)}"
        raise Error(f"PyTorch's result is {theirs}, but qopt's would be {codes.type}")


class _Activation(NamedTuple):
    tensor: Any
    """Held so that no other tensor gets its `id`."""
    version: int
    value: Any


class _Reader:
    def __init__(self, model: Any, file: str) -> None:
        self.model, self.file, self.problems = model, file, Problems()
        self.importer = Importer(self.problems)
        self.translator = QuantizedTranslator(self.importer)
        self.actual: dict[int, Any] = {}
        """What PyTorch computes for each value of the graph."""
        self.activations: dict[int, _Activation] = {}
        """The tensors that depend on an input, by their `id`."""
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.names: set[str] = set()

    def read(self, examples: Sequence[Any]) -> ModuleOp:
        graph, names = self.model.inlined_graph, input_names(self.model)
        if len(names) != len(examples):
            raise Error(f"{self.file}: the model takes {len(names)} inputs, not {len(examples)}")
        self._bind(graph.inputs(), [self.model._c, *examples])
        for tensor in examples:
            self._define(tensor, self._argument(tensor))
        inputs = list(map(Port, names, self.importer.body.args))
        outputs: list[Port] = []
        try:
            returned = self._read_block(graph)
            with self.problems.collect("the result", location(file=self.file)):
                outputs = self._output_ports(returned[0])
        except Stop:
            pass
        self.problems.refuse()
        module = ModuleOp([self.importer.finish("main", inputs, outputs, location(file=self.file))])
        verify(module)
        return module

    def _output_ports(self, returned: Any) -> list[Port]:
        if isinstance(returned, dict):
            named = {str(key): value for key, value in cast(dict[Any, Any], returned).items()}
        else:
            named = {f"result{index}": tensor for index, tensor in enumerate(_tensors(returned))}
        if not named or not all(isinstance(value, torch.Tensor) for value in named.values()):
            raise Error("a model must return tensors, or a dictionary of them")
        values = {name: self._translated(tensor) for name, tensor in named.items()}
        return [Port(k, codes_of(v)) for k, v in values.items()]

    def _bind(self, values: Any, actual: Sequence[Any]) -> None:
        self.actual.update(zip((value.unique() for value in values), actual, strict=True))

    def _define(self, tensor: Any, value: Any) -> None:
        self.activations[id(tensor)] = _Activation(tensor, tensor._version, value)

    def _argument(self, tensor: Any) -> SSAValue | Quantized:
        type = tensor_type(tensor.shape, _array(tensor).dtype)
        return self._wrapped(self.importer.add_argument(type), tensor)

    def _wrapped(self, codes: SSAValue, tensor: Any) -> SSAValue | Quantized:
        return Quantized(codes, _quantization(tensor)) if tensor.is_quantized else codes

    def _read_block(self, block: Any) -> list[Any]:
        for node in block.nodes():
            args = [self.actual[value.unique()] for value in node.inputs()]
            try:
                with pytorch_errors("PyTorch cannot run it on these inputs"):
                    self._bind(node.outputs(), self._read_node(node, args))
            except Error as error:
                what = node.kind().replace("::", ".")
                self.problems.add(what, location(_path(node), self.file), str(error))
                raise Stop from None
        return [self.actual[value.unique()] for value in block.outputs()]

    def _read_node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        match kind := node.kind():
            case "prim::Constant" | "prim::GetAttr":
                value = args[0].getattr(node.s("name")) if args else node.output().toIValue()
                return [self._own_copy(value) if isinstance(value, torch.Tensor) else value]
            case "prim::If":
                return self._read_block(list(node.blocks())[0 if args[0] else 1])
            case "prim::NumToTensor":
                return [torch.tensor(np.array(args[0]))]
            case "prim::RaiseException":
                raise Error(f"the model refuses these inputs: {args[0]}")
            case _:
                overload = node.schema().partition("(")[0].partition(".")[2]
                if (results := _on_containers(kind, overload, args)) is not None:
                    return results
                if node.schema() == "(no schema)":
                    raise Error("unsupported op")
                result = self._read_op(node, args)
                return [result] if node.outputsSize() == 1 else result or ()

    def _own_copy(self, tensor: Any) -> Any:
        """An op in place must not reach the user's tensor."""
        return self.copies.setdefault(id(tensor), (tensor, tensor.detach().clone()))[1]

    def _read_op(self, node: Any, args: list[Any]) -> Any:
        schema = cast(Any, torch)._C.parse_schema(node.schema())
        space, name = node.kind().split("::")
        op = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
        keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]

        def split(values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
            count = len(values) - len(keywords)
            return values[:count], dict(zip(keywords, values[count:], strict=True))

        positional, named = split(args)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_constant = not any(id(tensor) in self.activations for tensor in _tensors(args))
        if name in _FOLDED or (is_constant and not is_random):
            return op(*positional, **named)

        self.translator.location = where = location(self._new_name(_path(node), name), self.file)
        name, operands = f"{space}.{name}", None
        if not supports(overloaded := f"{name}.{schema.overload_name}".rstrip(".")):
            self.problems.add(name, where)
        else:
            with self.problems.collect(name, where):
                operands = split([self._translated(arg, args[0]) for arg in args])
        result = op(*positional, **named)
        tensors, values = list(_tensors(result)), None
        if operands:
            with self.problems.collect(name, where):
                values = self._translate(overloaded, *operands, tensors)
        for index, tensor in enumerate(tensors):
            # An argument stands in for a refused op's result, so that later ops are judged too.
            self._define(tensor, values[index] if values else self._argument(tensor))
        return result

    def _translate(
        self, name: str, args: list[Any], kwargs: dict[str, Any], results: list[Any]
    ) -> Sequence[Any] | None:
        if not results:
            raise Error("it turns a computed tensor into a Python value")
        first, translator = results[0], self.translator
        translator.result_quant = _quantization(first) if first.is_quantized else None
        translator.channels_last = _is_channels_last(first)
        if (found := translator.call(name, *args, **kwargs)) is self.importer.unknown:
            return None
        values = cast(Sequence[Any], found) if isinstance(found, list | tuple) else [found]
        if len(values) != len(results):
            raise Error(f"{len(results)} results are not supported")
        for tensor, value in zip(results, values, strict=True):
            if _is_channels_last(tensor):
                translator.laid_channels_last.add(codes_of(value))
            _check_result(tensor, value)
        return values

    def _translated(self, actual: Any, first: Any = None) -> Any:
        """An argument as the translator takes it. `first` is the op's first argument."""
        if isinstance(actual, list | tuple):
            return [self._translated(item) for item in cast(Sequence[Any], actual)]
        if isinstance(actual, torch.ScriptObject) and getattr(first, "is_quantized", False):
            return _unpack(actual, first.dim())
        if not isinstance(actual, torch.Tensor):
            return actual
        if (activation := self.activations.get(id(actual))) is None:
            return self._wrapped(self.translator.constant(_array(actual).copy()), actual)
        if activation.version != cast(Any, actual)._version:
            raise Error("it reads a tensor that was changed in place through another view")
        return activation.value

    def _new_name(self, path: str, op: str) -> str:
        """The module's path, followed by the op's name where the module has several ops."""
        longer = ".".join(filter(None, (path, op.strip("_"))))
        numbered = (f"{longer}_{index}" for index in range(1, len(self.names) + 2))
        name = next(n for n in (path, longer, *numbered) if n and n not in self.names)
        self.names.add(name)
        return name


def _attribute_path(value: Any) -> list[str]:
    node = value.node()
    return (
        [*_attribute_path(node.input()), node.s("name")] if node.kind() == "prim::GetAttr" else []
    )


def _path(node: Any) -> str:
    """The path of the module whose weights the node uses, or else whose `forward` holds it."""
    if scope := node.scopeName():
        return scope.split("/")[-1].removeprefix("__module.")
    # A saved graph has no scopes, and its record of calls skips the modules that FX flattened.
    for path in map(_attribute_path, node.inputs()):
        if "_packed_params" in path[1:]:
            return ".".join(path[: path.index("_packed_params", 1)])
    calls = (call.partition("(")[0] for call in node.getModuleHierarchy().split("."))
    return ".".join(name for name in calls if name not in ("", "UNKNOWN_INSTANCE"))
