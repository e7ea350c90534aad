"""Eager, FX and TorchScript quantized models, bit for bit against PyTorch."""

import copy
import sys

import numpy as np
import pytest

import qopt
from qopt.cli import main as qopt_command
from qopt.cli import opt as qopt_opt
from qopt.dialects.locations import source_name

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def torch(peer_module):
    torch = peer_module("torch")
    torch.manual_seed(0)
    before, threads = torch.backends.quantized.engine, torch.get_num_threads()
    torch.backends.quantized.engine = "fbgemm"
    torch.set_num_threads(1)  # The rounding of fbgemm's add depends on how the work is split.
    yield torch
    torch.backends.quantized.engine = before
    torch.set_num_threads(threads)


@pytest.fixture(params=["fbgemm", "qnnpack"])
def engine(request, torch):
    torch.backends.quantized.engine = request.param
    return request.param


def host_target(torch):
    """255 * 127 twice is 64770, unless the host's kernel saturates it to 32767."""
    if torch.backends.quantized.engine == "qnnpack":
        return "qnnpack"
    x = torch.quantize_per_tensor(torch.full((1, 2), 255.0), 1.0, 0, torch.quint8)
    w = torch.quantize_per_tensor(torch.full((1, 2), 127.0), 1.0, 0, torch.qint8)
    y = torch.ops.quantized.linear(x, torch.ops.quantized.linear_prepack(w, None), 512.0, 0)
    pool = "fbgemm" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "fbgemm-avx2"
    name = {127: "fbgemm", 64: "fbgemm-avx2"}[y.int_repr().item()]
    return qopt.Target.like(name, name=name, pool=pool)


def assert_same(torch, model, x, module=None):
    module = module or qopt.from_torch(model, (x,))
    (actual,) = qopt.run(qopt.lower(module, host_target(torch)), [x.numpy()]).values()
    np.testing.assert_array_equal(actual, model(x).numpy(), strict=True)


def eager(torch, body, x, qconfig=None):
    tq = torch.ao.quantization
    model = tq.QuantWrapper(body).eval()
    model.qconfig = qconfig or tq.get_default_qconfig(torch.backends.quantized.engine)
    tq.prepare(model, inplace=True)(x)
    return tq.convert(model)


def min_max(torch, transposed=False):
    """No target models a transposed convolution's pair saturation, which 7-bit codes avoid."""
    tq = torch.ao.quantization
    weight = tq.default_weight_observer if transposed else tq.default_per_channel_weight_observer
    activation = tq.MinMaxObserver.with_args(reduce_range=transposed)
    return tq.QConfig(activation=activation, weight=weight)


def function(torch, forward, **children):
    """A module that computes `forward(self, x)`."""
    module = type("Body", (torch.nn.Module,), {"forward": forward})()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def residual_cnn(torch, x):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    nn = torch.nn

    def unit(*sizes, **options):
        return [nn.Conv2d(*sizes, 3, padding=1, **options), nn.BatchNorm2d(sizes[1]), nn.ReLU()]

    def block():
        main = nn.Sequential(*unit(10, 10), *unit(10, 10, groups=10)[:2])
        return function(torch, lambda self, x: torch.relu(self.main(x) + x), main=main)

    layers = [*unit(3, 10), nn.MaxPool2d(3, 2, 1), block(), block(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(10, 50)).eval()
    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(model, mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


@pytest.mark.parametrize("form", ["eager", "traced", "scripted", "frozen"])
def test_group_conv_report(torch, form):
    x = torch.randn(2, 12, 16, 16)
    model = eager(torch, torch.nn.Conv2d(12, 24, 3, groups=4, bias=False), x)
    if form != "eager":
        model = torch.jit.script(model) if form == "scripted" else torch.jit.trace(model, x)
    model = torch.jit.freeze(model.eval()) if form == "frozen" else model
    module = qopt.from_torch(model, (x,))
    (conv,) = (op for op in module.walk() if op.name == "torch.quantized.conv")
    assert (source_name(conv), conv.w_quant.scale.shape) == ("module", (24, 1, 1, 1))
    assert_same(torch, model, x, module)
    assert qopt.check(module).verdict in ("exact", "rounding")


def test_multiplier_report(torch, engine):
    quantized = torch.ao.nn.quantized
    conv = quantized.Conv2d(3, 8, 3)
    weight = torch.quantize_per_tensor(torch.randn(8, 3, 3, 3) * 3, 2.39, 0, torch.qint8)
    conv.set_weight_bias(weight, torch.randn(8))
    conv.scale, conv.zero_point = 0.112, 128
    steps = quantized.Quantize(0.052, 128, torch.quint8), conv, quantized.DeQuantize()
    assert_same(torch, torch.nn.Sequential(*steps), torch.randn(2, 3, 24, 24) / 2)


def test_residual_cnn(torch, engine, tmp_path):
    x = torch.randn(5, 3, 18, 18)
    model = residual_cnn(torch, x)
    assert_same(torch, model, x)
    for form in (torch.jit.trace(model, x), torch.jit.script(model)):
        torch.jit.save(form, tmp_path / "cnn.pt")
        module = qopt.from_torch(torch.jit.load(tmp_path / "cnn.pt"), (x,))
        assert {"0", "4.main.0", "5.main.3", "8"} <= set(map(source_name, module.walk()))
        assert_same(torch, model, x, module)


LAYERS = [
    ("nn.Conv1d(4, 6, 3, stride=2, padding=1, dilation=2)", 3),
    ("nn.Conv2d(4, 1, (3, 2), stride=(1, 2), padding=(2, 0))", 4),
    ("nn.Conv2d(4, 6, 3, padding=1, padding_mode='reflect')", 4),
    ("nn.Conv3d(4, 6, 2, padding=1, groups=2)", 5),
    ("nn.ConvTranspose1d(4, 6, 3, stride=2, padding=1, output_padding=1)", 3),
    ("nn.ConvTranspose2d(4, 6, 3, stride=2, padding=(1, 0), groups=2)", 4),
    ("nn.ConvTranspose3d(4, 2, 2, stride=2)", 5),
    ("nn.Linear(9, 7)", 3),
    ("nn.Linear(9, 1, bias=False)", 3),
    ("fused.LinearReLU(nn.Linear(9, 7), nn.ReLU())", 3),
    ("fused.ConvReLU1d(nn.Conv1d(4, 6, 3), nn.ReLU())", 3),
    ("fused.ConvReLU3d(nn.Conv3d(4, 6, 3), nn.ReLU())", 5),
    ("nn.ReLU(inplace=True)", 4),
    ("nn.ReLU6()", 4),
    ("nn.Hardtanh(-1.3, 2.2)", 4),
    ("nn.Hardswish()", 4),
    ("nn.MaxPool1d(2)", 3),
    ("nn.MaxPool2d(2, ceil_mode=True)", 4),
    ("nn.AvgPool2d(2)", 4),
    ("nn.AvgPool2d(3, 2, 1, count_include_pad=False)", 4),
    ("nn.AdaptiveAvgPool2d(3)", 4),
    ("nn.AdaptiveAvgPool2d(1)", 4),
    ("nn.Dropout()", 4),
]


@pytest.mark.parametrize(("layer", "rank"), LAYERS)
def test_layers(torch, engine, layer, rank):
    if engine == "qnnpack" and "3d" in layer:
        torch.backends.quantized.engine = "fbgemm"  # QNNPACK cannot unpack 3-D weights.
    x = torch.randn(2, 4, *[9] * (rank - 2)) * 3
    body = eval(layer, {"nn": torch.nn, "fused": torch.ao.nn.intrinsic})
    assert_same(torch, eager(torch, body, x, min_max(torch, "Transpose" in layer)), x)


FUNCTIONS = [
    "f.add(conv(x), x)",
    "f.add(x, x.transpose(2, 3).contiguous())",
    "f.add_relu(conv(x), conv(x))",
    "f.mul(conv(x), x)",
    "torch.nn.functional.relu6(conv(x).contiguous())",
    "f.cat([conv(x), x], 1)",
    "x.view(x.size(0), x.size(1) * x.size(2), -1).permute(2, 0, 1).unsqueeze(1).squeeze(1)",
    "x.flatten(1).reshape(-1, 9)[2:7, 1]",
    "f.cat(x.chunk(2, 1)[::-1], 2)",
]


@pytest.mark.parametrize("text", FUNCTIONS)
def test_functions(torch, engine, text):
    def forward(self, x):
        return eval(text, {"torch": torch, "x": x, "f": self.f, "conv": self.conv})

    f, conv = torch.ao.nn.quantized.FloatFunctional(), torch.nn.Conv2d(4, 4, 1)
    x = torch.randn(2, 4, 9, 9)
    assert_same(torch, eager(torch, function(torch, forward, f=f, conv=conv), x, min_max(torch)), x)


@pytest.mark.parametrize("zero_point", [0, 1, 2])
def test_relu6_with_its_bound_on_a_tie(torch, engine, zero_point):
    quantized = torch.ao.nn.quantized
    steps = quantized.Quantize(0.8, zero_point, torch.quint8), quantized.ReLU6()
    assert_same(torch, torch.nn.Sequential(*steps, quantized.DeQuantize()), torch.arange(-3.0, 12))


def test_quantized_inputs_and_outputs_are_codes(torch):
    x = torch.quantize_per_tensor(torch.randn(3, 4), 0.1, 7, torch.quint8)
    module = qopt.from_torch(torch.nn.ReLU(), (x,))
    (actual,) = qopt.run(module, [x.int_repr().numpy()]).values()
    np.testing.assert_array_equal(actual, x.relu().int_repr().numpy(), strict=True)


def test_the_model_and_its_inputs_stay_as_they_were(torch):
    def forward(self, x):
        self.calls.add_(1)
        return self.inner(x.relu_())

    x = torch.randn(2, 4)
    model = function(torch, forward, inner=eager(torch, torch.nn.Linear(4, 4), x))
    model.register_buffer("calls", torch.zeros(()))
    traced, before = torch.jit.trace(copy.deepcopy(model), x.clone()), x.clone()
    calls = traced.calls.item()
    qopt.from_torch(model, (x,))
    qopt.from_torch(traced, (x,))
    assert (model.calls.item(), traced.calls.item()) == (0, calls)
    assert torch.equal(x, before)


def test_a_change_through_a_view_is_followed(torch):
    def forward(self, x):
        x.view(-1).relu_()
        return x

    x = torch.randn(2, 4)
    assert_same(torch, eager(torch, function(torch, forward), x), x)


def test_unsupported_ops_are_listed_together(torch):
    nn, x = torch.nn, torch.randn(2, 4, 5, 5)
    body = nn.Sequential(nn.ELU(), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(3))
    with pytest.raises(qopt.Error) as refusal:
        qopt.from_torch(eager(torch, body, x, min_max(torch)), (x,))
    message = str(refusal.value)
    assert "quantized.elu 'module.0', quantized.group_norm 'module.2'" in message
    assert "aten.adaptive_avg_pool2d 'module.3'" in message


def test_files_on_the_command_line(torch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(2, 4, 5, 5)
    model = eager(torch, torch.nn.Conv2d(4, 4, 3), x)
    torch.jit.save(torch.jit.trace(model, x), "traced.pt")
    torch.jit.save(torch.jit.script(model), "scripted.pt")
    torch.save(model.state_dict(), "weights.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "traced.pt").read_bytes()[:999])
    np.save("x.npy", x.numpy())
    np.save("y.npy", model(x).numpy())

    expect = ["--target", host_target(torch).name, "--expect", "y.npy"]
    for name in ("traced.pt", "scripted.pt"):
        assert qopt_command.main(["run", name, "--input", "x.npy", *expect]) == 0
    assert qopt_command.main(["check", "traced.pt"]) == 0
    assert qopt_opt.main(["scripted.pt", "--input", "7x4x6x6xf32"]) == 0
    assert "tensor<7x4x4x4xf32>" in capsys.readouterr().out
    for arguments, cause in [
        (["scripted.pt"], "records no input shapes"),
        (["scripted.pt", "--input", "2x3x5x5xf32"], "PyTorch cannot run it"),
        (["weights.pt"], "a checkpoint of torch.save"),
        (["cut.pt"], "not a whole file"),
    ]:
        assert qopt_command.main(["run", *arguments]) == 2
        assert cause in capsys.readouterr().err


def test_float_modules_and_pt2_files(torch, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Flatten()), torch.randn(2, 3, 4)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    for module in (qopt.from_torch(model, (x,)), qopt.load(tmp_path / "m.pt2")):
        np.testing.assert_array_equal(*qopt.run(module, [x.numpy()]).values(), model(x).numpy())


def test_without_torch_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(qopt.Error, match="pip install torch"):
        qopt.from_torch(object(), ())
