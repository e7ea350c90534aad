"""Writing weights as ONNX's external data, where one file cannot hold them."""

import math
from collections.abc import Callable
from typing import BinaryIO, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from xdsl.dialects.builtin import ModuleOp

from ...dialects.mapping import check_unchanged
from ...dialects.onnx.constant import ConstantOp
from ...errors import Error
from ...numerics.arrays import Array
from .tensors import packed_size

# Protobuf's limit, less room for the graph itself.
MOST_INLINE_BYTES = 2**31 - 2**25
# Shape inference reads axes and sizes only from the model's own file.
_LEAST_EXTERNAL_BYTES = 1024
_PAGE = 4096

Store: TypeAlias = Callable[[Array, str], TensorProto]
"""Makes a named tensor of an array: `inline_tensor`, or `ExternalData.tensor`."""


def fits_one_file(module: ModuleOp) -> bool:
    constants = (op for op in module.walk() if isinstance(op, ConstantOp) and op.result.first_use)
    # A body's copy of a constant is written only once.
    arrays = {id(op.properties["value"]): op.value for op in constants}.values()
    return sum(packed_size(values.shape, values.dtype) for values in arrays) <= MOST_INLINE_BYTES


def check_inline_size(size: int) -> None:
    if size > MOST_INLINE_BYTES:
        raise Error("the weights exceed the 2 GiB that an .onnx file holds; write .mlir instead")


def inline_tensor(values: Array, name: str) -> TensorProto:
    check_unchanged([values])
    return numpy_helper.from_array(values, name)


class ExternalData:
    """The layout of one data file. It holds the arrays themselves, not copies."""

    def __init__(self, location: str) -> None:
        self.location, self.size = location, 0
        self._arrays: list[tuple[int, Array]] = []

    def tensor(self, values: Array, name: str) -> TensorProto:
        """An initializer whose data is to be in the file."""
        if (length := packed_size(values.shape, values.dtype)) < _LEAST_EXTERNAL_BYTES:
            return inline_tensor(values, name)
        offset = math.ceil(self.size / _PAGE) * _PAGE
        self._arrays.append((offset, values))
        self.size = offset + length
        tensor = TensorProto(
            name=name,
            dims=values.shape,
            data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": self.location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def write(self, stream: BinaryIO) -> None:
        end = 0
        for offset, values in self._arrays:
            check_unchanged([values])
            stream.write(bytes(offset - end))
            end = offset + stream.write(_packed(values))
        check_unchanged(values for _, values in self._arrays)


def _packed(values: Array) -> bytes | memoryview:
    if packed_size(values.shape, values.dtype) < values.nbytes:
        return numpy_helper.from_array(values).raw_data
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
