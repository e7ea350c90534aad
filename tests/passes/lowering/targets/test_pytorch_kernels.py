"""PyTorch chooses its kernels by shapes and memory layouts."""

import numpy as np
import pytest

import qopt
from qopt.passes.list_float_ops import unverified_ops

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def torch(peer_module):
    torch = peer_module("torch")
    torch.manual_seed(0)
    before, threads = torch.backends.quantized.engine, torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.backends.quantized.engine = before
    torch.set_num_threads(threads)


def compare(torch, engine, body, shape):
    """How many results differ from PyTorch's, qopt's doubts, and the verdict of its check."""

    class Net(torch.nn.Module):
        def forward(self, x):
            return body(torch.quantize_per_tensor(x, 0.03, 120, torch.quint8)).dequantize()

    torch.backends.quantized.engine, x = engine, torch.randn(shape)
    module = qopt.from_torch(torch.jit.trace(Net(), x), (x,))
    lowered = qopt.lower(module, engine)
    (actual,) = qopt.run(lowered, [x.numpy()]).values()
    doubts = [reason for _, reason in unverified_ops(lowered)]
    verdict = qopt.check(module, [x.numpy()], target=engine).verdict
    return np.count_nonzero(actual != Net()(x).numpy()), doubts, verdict


@pytest.mark.parametrize("engine", ["qnnpack", "fbgemm"])
@pytest.mark.parametrize(
    ("rank", "window", "is_faulty"),
    [
        (2, (3, 1, 1, 2), True),
        (2, ((2, 5), (2, 1), (1, 2), (1, 3)), True),
        (1, (3, 2, 1, 3), True),
        (2, (3, 2, 1, 2, True), False),
        (2, (3, 2, 1, 1), False),
        (2, (3, 1, 0, 2), False),
    ],
)
def test_max_pool(torch, engine, rank, window, is_faulty):
    pool = getattr(torch.nn.functional, f"max_pool{rank}d")
    shape = (2, 5, *(13, 14)[:rank])
    differing, doubts, verdict = compare(torch, engine, lambda q: pool(q, *window), shape)
    assert (differing, doubts) == (0, [])
    assert (verdict == "wrong") == (is_faulty and engine == "qnnpack")


@pytest.mark.parametrize("engine", ["qnnpack", "fbgemm"])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_broadcast_add_is_reproduced_or_marked(torch, engine, has_gaps):
    def body(q):
        other = q[:1, :, ::2] if has_gaps else q[:1, :, :50].contiguous()
        return torch.ops.quantized.add(q[:, :, 50:].contiguous(), other, 0.06, 119)

    differing, doubts, _ = compare(torch, engine, body, (40, 3, 100))
    assert (differing > 0) == has_gaps
    assert ["mixed memory layouts" in doubt for doubt in doubts] == [True] * has_gaps
