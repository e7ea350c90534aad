import numpy as np
import pytest

import qopt
from qopt.interpreter.kernels import n_bits
from support.models import model_of


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("band", [1, 3 * 40, 2**17])
def test_the_product_does_not_depend_on_the_bands(bits, band, monkeypatch):
    monkeypatch.setattr(n_bits, "_BAND_ELEMENTS", band)
    monkeypatch.setattr(n_bits, "_BAND_COLUMNS", 1)
    random = np.random.default_rng(0)
    codes, zeros = random.integers(0, 2**bits, (7, 3, 16)), random.integers(0, 2**bits, (7, 3, 1))
    scales, bias = 2.0 ** random.integers(-2, 2, (7, 3, 1)), random.integers(-9, 9, 7)
    x = {"x": random.integers(-4, 5, (2, 5, 40)).astype(np.float32)}
    packed = codes.reshape(7, 3, -1, 8 // bits) @ 2 ** np.arange(0, 8, bits)
    model = model_of(
        f"y = com.microsoft.MatMulNBits<K=40, N=7, bits={bits}, block_size=16>(x, b, s, z, , c)",
        x,
        b=packed.astype(np.uint8),
        s=scales.ravel().astype(np.float32),
        z=zeros.ravel().astype(np.float32),
        c=bias.astype(np.float32),
    )
    weight = ((codes - zeros) * scales).reshape(7, -1)[:, :40]
    np.testing.assert_array_equal(qopt.run(qopt.load(model), x)["y"], x["x"] @ weight.T + bias)
