"""Tensor files, and writing files whole."""

import io
import os
import stat
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from qopt.errors import Error
from qopt.formats.data.tensors import read_npy, read_npz, read_pb, read_raw, write_npz
from qopt.formats.files import write_text

ARRAYS = hnp.arrays(
    hnp.integer_dtypes() | hnp.floating_dtypes() | hnp.boolean_dtypes(),
    hnp.array_shapes(min_dims=0, min_side=0),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tensors")


def saved(save, values):
    stream = io.BytesIO()
    save(stream, values)
    return stream.getvalue()


@given(ARRAYS, st.sampled_from([np.savez, np.savez_compressed]))
def test_reads_what_numpy_writes(folder, values, save):
    save(folder / "a.npz", x=values.T)
    expected = values.T.astype(values.dtype.newbyteorder("="))
    np.testing.assert_array_equal(read_npz(str(folder / "a.npz"))["x"], expected, strict=True)


def test_any_name_survives(tmp_path):
    names = ["file", "allow_pickle", "a/b", "/fc/Gemm_output_0", "../up", "x", "x.npy", "é:0"]
    path = str(tmp_path / "no-suffix")
    write_npz(path, {name: np.array(index) for index, name in enumerate(names)})
    assert read_npz(path) == {name: index for index, name in enumerate(names)}
    with np.load(path) as loaded:
        assert loaded.files == names


@pytest.mark.parametrize(
    ("shape", "cause"), [((2**40,), "limit"), ((2**28,), "promises"), ((-1,), "negative")]
)
def test_a_header_allocates_nothing(tmp_path, shape, cause):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    data = saved(np.lib.format.write_array_header_1_0, header) + bytes(8)
    (tmp_path / "a.npy").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", data)
    tracemalloc.start()
    try:
        for read, name in ((read_npy, "a.npy"), (read_npz, "a.npz")):
            with pytest.raises(Error, match=f"{name}: .*{cause}"):
                read(str(tmp_path / name))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_refuses_pickles(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(Error, match="not plain numbers"):
        read_npy(str(tmp_path / "a.npy"))


def test_refuses_external_data(tmp_path):
    tensor = onnx.TensorProto(data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    onnx.save_tensor(tensor, tmp_path / "a.pb")
    with pytest.raises(Error, match="external data"):
        read_pb(str(tmp_path / "a.pb"))


def test_raw_bytes_settle_only_one_dimension(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(16))
    with pytest.raises(Error, match=r"do not settle int8 of shape \[\?, \?\]"):
        read_raw(str(tmp_path / "a.bin"), (None, None), np.dtype(np.int8))


@pytest.mark.parametrize(
    ("read", "save"),
    [
        (read_npy, np.save),
        (read_npz, np.savez_compressed),
        (read_pb, lambda f, a: f.write(onnx.numpy_helper.from_array(a).SerializeToString())),
    ],
)
@given(data=st.data())
def test_damage_raises_only_error(folder, read, save, data):
    whole, path = saved(save, np.arange(6, dtype=np.float32)), folder / "damaged"
    cut = data.draw(st.integers(0, len(whole) - 1))
    path.write_bytes(whole[:cut])
    with pytest.raises(Error, match="damaged: "):
        read(str(path))
    path.write_bytes(whole[:cut] + data.draw(st.binary(min_size=1, max_size=1)) + whole[cut + 1 :])
    with suppress(Error):
        read(str(path))


def test_writing_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    with write_text(link) as stream:
        stream.write("new")
        stream.flush()
        assert real.read_text() == "old"
    assert link.is_symlink() and real.read_text() == "new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with write_text(pipe) as stream:
            stream.write("text")
        assert reader.read() == "text" and pipe.is_fifo()
