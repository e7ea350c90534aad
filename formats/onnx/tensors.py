"""ONNX's tensors and tensor types, checked before anything is allocated."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import Message
from onnx import SparseTensorProto, TensorProto, TypeProto, ValueInfoProto, numpy_helper

from ...dialects.mapping import map_file
from ...errors import Error
from ...guard import note_read
from ...numerics.arrays import (
    Array,
    DType,
    Shape,
    check_size,
    format_shape,
    integer_range,
    is_integer,
)
from ...text import printable, refuse_lfs_pointer
from ..building.node import onnx_dtype
from ..literals import element_bits, from_bytes

_LEAST_MAPPED_BYTES = 2**16


def text(name: str | bytes) -> str:
    """protobuf gives bytes for a string that is not valid UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def declared_shape(type: TypeProto) -> Shape | None:
    if not type.tensor_type.HasField("shape"):
        return None
    dims = type.tensor_type.shape.dim
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims
    )


def packed_size(shape: tuple[int, ...], dtype: DType) -> int:
    """In bytes. Narrow numbers share a byte, but booleans do not."""
    return math.ceil(math.prod(shape) * (8 if dtype == np.bool_ else element_bits(dtype)) / 8)


def read_tensor(tensor: TensorProto, model_path: Path | None = None) -> Array:
    shape, dtype = tuple(tensor.dims), onnx_dtype(tensor.data_type)
    check_size(shape, dtype)
    packed = dtype != np.bool_
    if tensor.data_location == TensorProto.EXTERNAL:
        stored = _external_data(tensor, packed_size(shape, dtype), model_path)
        values = from_bytes(stored, shape, dtype, packed=packed)
        # Neither BLAS nor the native engine takes elements that start at an odd address.
        return values if values.flags.aligned else from_bytes(bytes(stored), shape, dtype)
    if data := tensor.raw_data:
        return from_bytes(data, shape, dtype, packed=packed)
    if is_integer(dtype) and element_bits(dtype) >= 8:
        low, high = integer_range(dtype)
        for listed in (tensor.int32_data, tensor.uint64_data):
            if listed and not low <= min(listed) <= max(listed) <= high:
                raise Error(f"an element is out of range for {dtype}")
    elif is_integer(dtype):
        data = np.array(tensor.int32_data).astype(np.uint8).tobytes()
        return from_bytes(data, shape, dtype, packed=True)
    try:
        return numpy_helper.to_array(tensor)
    except ValueError:
        raise Error(f"the data does not have the length of shape {format_shape(shape)}") from None


def read_sparse(sparse: SparseTensorProto, model_path: Path | None = None) -> Array:
    """With zeros filled in. An index is a position in the flat tensor, or a row of coordinates."""
    values, indices = (read_tensor(part, model_path) for part in (sparse.values, sparse.indices))
    check_size(shape := tuple(sparse.dims), values.dtype)
    dense = np.zeros(shape, values.dtype)
    target = dense.reshape(-1) if indices.ndim == 1 else dense
    fitting = (values.shape, (values.size, len(shape)))
    if values.ndim != 1 or indices.dtype != np.int64 or indices.shape not in fitting:
        raise Error("a sparse tensor needs a list of values, and an int64 index for each")
    if ((indices < 0) | (indices >= target.shape)).any():
        raise Error(f"an index lies outside shape {format_shape(shape)}")
    target[tuple(np.atleast_2d(indices.T))] = values
    return dense


def external_tensors(message: Message) -> Iterator[TensorProto]:
    """All in a model or a part of one: in functions, subgraphs, attributes and sparse tensors."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
    elif not isinstance(message, ValueInfoProto):  # These are many, and hold no tensor.
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from external_tensors(part)


def note_data_files(model: Message, model_path: Path) -> None:
    """No output may replace one, even if no node reads its tensors."""
    for name in {_entries(tensor).get("location", "") for tensor in external_tensors(model)}:
        note_read(model_path.parent / name, part_of=model_path)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: text(entry.value) for entry in tensor.external_data}


def _external_data(tensor: TensorProto, size: int, model_path: Path | None) -> bytes | memoryview:
    entries = _entries(tensor)
    name = entries.get("location", "")
    if model_path is None:
        raise Error(f"the data is in the file '{name}', so the model must be given by its path")
    try:
        path = (model_path.parent / name).resolve()
        # In a download cache, the model and its data are both links into another folder.
        folders = (model_path.parent.resolve(), model_path.resolve().parent)
        if Path(name).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise Error(f"external data '{name}' lies outside the model's folder")
        if not path.is_file():
            raise Error(f"external data '{name}' is missing")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        if length != size:
            raise Error(f"external data '{name}' has a length of {length} bytes, not {size}")
        with path.open("rb") as file:
            try:
                refuse_lfs_pointer(file.peek())
            except Error as error:
                raise Error(f"external data '{name}': {error}") from None
            if not 0 <= offset <= path.stat().st_size - size:
                raise Error(f"external data '{name}' is too short")
            shown = printable(str(model_path.parent / name), 1000)
            if size >= _LEAST_MAPPED_BYTES and (mapped := map_file(file, shown)):
                return mapped[offset : offset + size]
            file.seek(offset)
            return file.read(size)
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"external data '{name}': {getattr(error, 'strerror', error)}") from None
