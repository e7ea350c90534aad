"""`torch.export` programs and PT2E graphs, each against PyTorch's own output."""

import math

import numpy as np
import pytest

import qopt
from qopt.dialects.locations import source_name
from qopt.dialects.program import body_ops, entry, input_ports

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")
LARGEST = float(np.finfo(np.float32).max)


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def each(*layers):
    """Export is slow, so one program holds many layers side by side."""
    return Model(lambda x, *layers: [layer(x) for layer in layers], *layers)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def assert_matches(module, model, x, tolerance=1e-5):
    with torch.no_grad():
        expected = model(x.clone())
    expected = expected if isinstance(expected, list | tuple) else [expected]
    results = qopt.run(module, [x.numpy()])
    assert list(results) == [f"result{index}" for index in range(len(expected))]
    for (name, result), wanted in zip(results.items(), expected, strict=True):
        np.testing.assert_allclose(
            result, wanted.numpy(), tolerance, tolerance, err_msg=name, strict=True
        )


def trained(model):
    """Fresh normalizations are the identity, which would hide a swapped argument."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5 if "var" in name else -1, 1.5)
    return model.eval()


def in_place(x):
    y = x + 1
    y[:, 1:3].mul_(2)
    y[0] = 7
    y[x[..., 0] < -1] = 5
    y.view(-1).relu_().sub_(0.5, alpha=3)
    return y.masked_fill_(x > 1, -2).clamp_(max=3)


def masks(x):
    keep = (x > 0).float()
    causal = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return [
        (x + (1 - keep) * -LARGEST).softmax(-1),
        x.masked_fill(causal, -math.inf).softmax(-1),
        x - LARGEST * keep,
        x + -math.inf,
        torch.where((x < 0) & ~causal | (x >= 1), x, 0.0),
    ]


def promotion(x):
    n, byte = (x * 9).int(), (x.abs() * 9).to(torch.uint8)
    return [
        *(n * 0.5, n / 2, n + x, n + n.sum(), byte + n.to(torch.int8), byte + 250, 2 - n),
        *(x + x.double().sum(), x.half() * 1e-5, n // 4, n % -3, n.div(4, rounding_mode="trunc")),
        *(n > 0.5, n != 2, (x > 0) + (x > 1), (x > 0) * 3, (x > 0).sum(1), n.sigmoid(), n**2),
        *(n.clamp(0.5, 3), torch.cat([n, x]), torch.maximum(n, x), x.clamp(min=-x), n.cumsum(1)),
        *(n & 6, ~n, x.isinf()),
    ]


def reductions(x):
    return [
        *(x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.mean((2, 3)), x.amax((1, 2))),
        *(*x.min(1), x.max(), x.argmax(), x.argmin(2, keepdim=True), x.var(1), x.std((1, 2))),
        *((x > 1).any(1), (x > -1).all(-1), x.log_softmax(1), F.normalize(x), x.abs().rsqrt()),
        *(x.prod(1), *torch.var_mean(x, (2, 3), correction=0)),
    ]


def shapes(x):
    order = torch.tensor([2, -1, 0])
    return [
        *(x.flatten(1), x.permute(0, 2, 3, 1), x.transpose(1, -1).reshape(-1, 4), x[None, 1]),
        *(x[:, :1].squeeze(), x[..., 1:-1:2], *x.chunk(3, 2), *x.split([1, 3], 1), *x.unbind()),
        *(torch.stack([x, -x], 2), x[:, :1].expand(3, -1, 5, -1, -1), x.repeat(2, 1, 1, 2, 1)),
        *(x[:, order], x[:, :, order, order], x.flip(1, 3), x.roll(2, 3), F.pixel_shuffle(x, 2)),
        *(F.pad(x, (1, 2, 0, -1), value=3.0), x.gather(1, x.argmax(1, True)), torch.ones_like(x)),
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")),
    ]


def attention(x):
    q, k, v = x, x.flip(1), x * 2
    return [
        F.scaled_dot_product_attention(q, k, v),
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(q, k, v, x > 0.8),  # Some rows see nothing.
        F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], x, enable_gqa=True),
        torch.baddbmm(x[0], x[0], x[1], beta=2, alpha=3),
        torch.addmm(x[0, 0, 0], x[0, 0], x[0, 1], beta=2, alpha=3),
        torch.einsum("bhid,bhjd->bij", q, k),
        x @ x[0, 0, 0],
    ]


def transformer(x, embedding, heads, *encoders):
    y, padding = embedding((x.abs() * 3).long()), x > 1
    results = [*heads(y, y, y, key_padding_mask=padding)]
    return results + [encoder(y, src_key_padding_mask=padding) for encoder in encoders]


IMAGE = (2, 4, 6, 6)
CASES = {
    "1d": lambda: (
        each(
            nn.Conv1d(4, 6, 4, padding="same", groups=2),
            nn.ConvTranspose1d(4, 3, 3, 2, 1, 1),
            nn.MaxPool1d(3, 2, 1),
            nn.AvgPool1d(2),
            nn.BatchNorm1d(4),
            nn.Linear(9, 5),
            nn.Conv2d(2, 3, 2),
        ),
        (2, 4, 9),
    ),
    "2d": lambda: (
        each(
            nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False),
            nn.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), groups=2, dilation=2),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.MaxPool2d(2, 1, dilation=2),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(2, 4, 1, ceil_mode=True, count_include_pad=False),
            nn.AvgPool2d(2, divisor_override=3),
            *(nn.AdaptiveAvgPool2d(size) for size in (1, (2, 3), (4, 7))),
            nn.AdaptiveMaxPool2d((4, 2)),
            *(nn.Upsample(scale_factor=factor) for factor in (2, 1.7)),
            nn.Upsample((7, 4)),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Upsample((9, 5), mode="bilinear", align_corners=True),
        ),
        IMAGE,
    ),
    "3d": lambda: (
        each(nn.Conv3d(2, 3, 2, padding=1), nn.ConvTranspose3d(2, 3, 2, 2), nn.MaxPool3d(2)),
        (1, 2, 3, 4, 5),
    ),
    "norms": lambda: (
        each(
            nn.BatchNorm2d(4, eps=0.1),
            nn.BatchNorm2d(4, affine=False, track_running_stats=False),
            nn.LayerNorm((6, 6), eps=0.1),
            nn.LayerNorm(6, elementwise_affine=False),
            nn.GroupNorm(2, 4, eps=0.1),
            nn.InstanceNorm2d(4, affine=True),
            nn.RMSNorm(6),
        ),
        IMAGE,
    ),
    "activations": lambda: (
        each(
            *(nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 1), nn.LeakyReLU(0.2), nn.PReLU(4)),
            *(nn.ELU(0.5), nn.SELU(), nn.CELU(2), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish()),
            *(
                nn.Hardswish(),
                nn.Hardsigmoid(),
                nn.Softplus(2, 1),
                nn.Tanh(),
                nn.GLU(),
                nn.Dropout(),
            ),
        ),
        IMAGE,
    ),
    **{
        function.__name__: lambda function=function: (Model(function), IMAGE)
        for function in (in_place, masks, promotion, reductions, shapes, attention)
    },
    "transformer": lambda: (
        Model(
            transformer,
            nn.Embedding(20, 8, padding_idx=1),
            nn.MultiheadAttention(8, 2, batch_first=True),
            nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True),
        ),
        (2, 5),
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", CASES)
def test_float_programs_match_pytorch(case):
    model, shape = CASES[case]()
    x = random(*shape)
    assert_matches(qopt.from_torch(trained(model), (x,)), model, x)


def residual_cnn():
    def forward(x, stem, block, head):
        x = stem(x)
        return head(F.relu(x + block(x)))

    return Model(
        forward,
        nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        nn.Conv2d(8, 8, 3, padding=1, groups=4),
        nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )


def test_a_saved_program_keeps_its_names_and_dynamic_batch(tmp_path):
    model = trained(residual_cnn())
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (random(2, 3, 8, 8),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "model.pt2")
    module = qopt.load(tmp_path / "model.pt2")
    assert [(p.name, p.shape) for p in input_ports(entry(module))] == [("x", (None, 3, 8, 8))]
    assert {
        ("onnx.Conv", "layers.0.0"),
        ("onnx.BatchNormalization", "layers.0.1"),
        ("onnx.Gemm", "layers.2.3"),
    } <= {(op.name, source_name(op)) for op in body_ops(entry(module))}
    assert_matches(module, model, random(5, 3, 8, 8))


@pytest.mark.slow
def test_16_bit_floats_are_rounded_once():
    layer = nn.Linear(10, 5).half()
    model = Model(
        lambda x, layer: [
            *(F.silu(x), F.mish(x), F.selu(x), F.softplus(x, 0.3), x.abs().rsqrt()),
            *(torch.sub(x, x.flip(0), alpha=0.3), (x * 40).var(-1), layer(x)),
            *(F.adaptive_avg_pool2d(x, (4, 3)), F.avg_pool2d(x, 2, divisor_override=3)),
            F.instance_norm(x * 100) + 8,
        ],
        layer,
    )
    x = (random(2, 4, 6, 10) * 4).half()
    results = qopt.run(qopt.from_torch(model, (x,)), [x.numpy()])
    for result, wanted in zip(results.values(), model(x), strict=True):
        # Two float32 libraries may round a near tie apart, but a second rounding moves many.
        np.testing.assert_array_max_ulp(result, wanted.detach().numpy(), 1)
        assert (result != wanted.detach().numpy()).mean() < 0.05


@pytest.mark.slow
def test_the_ends_of_a_range():
    floors = Model(lambda x: [x // 3, x // -3, torch.div(x, 7, rounding_mode="floor")])
    x = torch.arange(-128, 128).to(torch.int8)
    assert_matches(qopt.from_torch(floors, (x,)), floors, x, tolerance=0)
    special = Model(lambda x: [x.sign(), x**0.5, x**-0.5])
    x = torch.tensor([-0.0, 4, -4, math.nan, math.inf, -math.inf])
    assert_matches(qopt.from_torch(special, (x,)), special, x, tolerance=0)


def test_batch_and_sequence_may_both_be_dynamic():
    model = trained(
        Model(lambda x, f: f(x), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    )
    dynamic = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(model, (random(3, 5, 8),), dynamic_shapes=dynamic)
    assert_matches(qopt.from_torch(program), model, random(4, 7, 8))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_pt2e_cnn_lowers_wholly_and_passes_the_check(per_channel, peer_module):
    pt2e = peer_module("torchao.quantization.pt2e.quantize_pt2e")
    xnnpack = peer_module("torchao.testing.pt2e._xnnpack_quantizer")
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=per_channel)
    # A mean of nine codes is never a tie, which the order of a float sum would decide.
    x = random(4, 3, 6, 6)
    graph = torch.export.export(trained(residual_cnn()), (x,)).module()
    prepared = pt2e.prepare_pt2e(graph, xnnpack.XNNPACKQuantizer().set_global(config))
    prepared(x)
    model = pt2e.convert_pt2e(prepared)
    module = qopt.from_torch(model, (x,))
    assert_matches(module, model, x, tolerance=0)
    names = {op.name for op in body_ops(entry(qopt.lower(module)))}
    assert {"qint.conv", "qint.matmul", "qint.add"} <= names
    moves = {"onnx.Constant", "onnx.MaxPool", "onnx.Reshape", "onnx.Transpose"}
    assert {name for name in names if not name.startswith("qint.")} <= moves
    assert qopt.check(module, [x.numpy()]).verdict in ("exact", "rounding")


def test_decomposed_ops_are_bit_exact_at_ties(peer_module):
    peer_module("torch.ao.quantization.fx._decomposed")
    ops, scales = torch.ops.quantized_decomposed, [0.052, 0.19, 0.112, 2.39, 0.007, 0.3]
    zero_points = torch.arange(6) - 2

    def forward(x):
        results = []
        for row, scale in zip(x, scales, strict=True):
            for grid in ((s, 3, -100, 90, torch.int8) for s in (scale, float(np.float32(scale)))):
                codes = ops.quantize_per_tensor(row, *grid)
                results += [codes, ops.dequantize_per_tensor(codes, *grid)]
            results.append(torch.fake_quantize_per_tensor_affine(row, scale, 3, 0, 127))
        for dtype in (torch.float32, torch.float64):
            grid = (torch.tensor(scales, dtype=dtype), zero_points, 0, -127, 100, torch.int8)
            codes = ops.quantize_per_channel(x, *grid)
            results += [codes, ops.dequantize_per_channel(codes, *grid)]
        return results

    x = torch.outer(torch.tensor(scales), torch.arange(-140, 140) + 0.5)
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)], 1)
    assert_matches(qopt.from_torch(Model(forward), (x,)), forward, x, tolerance=0)


def test_one_message_lists_every_unsupported_op_with_its_place():
    layers = Model(lambda x: x.sort()[0]), Model(lambda x: x.cumprod(0)), Model(torch.rand_like)
    with pytest.raises(qopt.Error) as refusal:
        qopt.from_torch(nn.Sequential(*layers), (random(3),))
    assert "aten.sort '0', aten.cumprod '1', aten.rand_like '2'" in str(refusal.value)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Dropout(), "training mode"),
        (nn.BatchNorm2d(4), "training mode"),
        (nn.MaxPool2d(2, return_indices=True), "result 1 of aten.max_pool2d_with_indices"),
        (Model(lambda x: x if x.sum() > 0 else -x), "PyTorch cannot export it"),
    ],
)
def test_what_cannot_be_kept_is_refused_quietly(model, cause, capfd):
    with pytest.raises(qopt.Error, match=cause):
        qopt.from_torch(model, (random(*IMAGE),))
    assert capfd.readouterr() == ("", "")
