"""Writes through views and aliases, against PyTorch on other inputs than the example."""

import random

import numpy as np
import pytest

import qopt

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def torch(peer_module):
    torch = peer_module("torch")
    torch.manual_seed(0)
    return torch


def network(torch, body):
    """A module whose `forward(x)` has these statements, with its source."""
    source = "def forward(self, x):\n" + "".join(f"    {line}\n" for line in body.split("; "))
    exec(source, scope := {"torch": torch})
    net = type("Net", (torch.nn.Module,), {"forward": scope["forward"]})()
    net.register_buffer("kept", torch.zeros(4, 4))
    return net, source


def read(torch, body, way):
    (net, source), x = network(torch, body), torch.randn(4, 4)
    if way == "traced":
        net = torch.jit.trace(net, x.clone(), strict=False, check_trace=False)
    elif way == "scripted":
        holder = type("Holder", (torch.nn.Module,), {})()
        holder.register_buffer("kept", torch.zeros(4, 4))
        net = torch.jit.script(holder)
        net.define(source)
    elif way == "eager":  # A quantized layer makes qopt trace the module.
        net.unused = torch.ao.nn.quantized.Quantize(1.0, 0, torch.quint8)
    return qopt.from_torch(net, (x,))


def assert_same(torch, body, module):
    x = torch.randn(4, 4) * 5
    expected = torch.utils._pytree.tree_leaves(network(torch, body)[0](x.clone()))
    actual = qopt.run(module, [x.numpy()]).values()
    for mine, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(mine, theirs.numpy(), body, strict=True)


FOLLOWED = [
    "y = torch.zeros(4, 6); y[:, :4] = x * 2; y[0] = 1.0; return y",
    "y = torch.zeros_like(x); v = y.t(); y[1] = x[2]; y[:, 1] += x[0]; return v, y",
    "y = x.new_ones(2, 4); e = y[0].expand(3, 4); y.copy_(x[:2]); return e + 1",
    "y = x + 1; a, b = y.chunk(2); a.mul_(b); y.unbind(1)[2].zero_(); return y, a",
    "v = x.view(-1); x.masked_fill_(x > 0, 3.0); return v",
    "y = x * 2; y[1:][x[1:] > 0] = 0.5; return y",
    "y = x * 2; c = y.t().reshape(-1); y.detach().neg_(); return c, y",
    "return x + 1, {'b': (x * 2, x * 3), 'a': (x - 1, x - 2)}",
]


@pytest.mark.parametrize("way", ["traced", "scripted", "exported"])
@pytest.mark.parametrize("body", FOLLOWED)
def test_writes_are_followed(torch, body, way):
    assert_same(torch, body, read(torch, body, way))


CODES = "q = torch.quantize_per_tensor(x, 0.1, 100, torch.quint8); v = q.view(-1); "
RELU6 = "torch.ops.quantized.relu6(q, True)"


@pytest.mark.parametrize(
    ("way", "body"),
    [
        ("scripted", "y = x + 1; y.data.mul_(2); return y"),
        ("scripted", "y = torch.zeros(2, 4); torch.add(x[0], x[1], out=y[1]); return y"),
        ("traced", "y = torch.zeros(2, 4); torch.add(x[0], x[1], out=y[1]); return y"),
        ("scripted", "ys = [torch.ones(1)]; ys[0] = torch.zeros(1); ys += [x]; return ys"),
        ("traced", "y = x + 1; y.diagonal().fill_(7); y.t_(); return y, y.narrow(0, 1, 2)"),
        ("traced", CODES + f"r = {RELU6}; return v.dequantize(), r.dequantize()"),
        ("eager", CODES + "q[1:3].relu_(); return v.dequantize()"),
        ("eager", "self.kept.add_(x); return {'a': (x, x + 1), 'b': (x * 2, x)}"),
    ],
)
def test_writes_of_torchscript_alone_are_followed(torch, way, body):
    assert_same(torch, body, read(torch, body, way))


@pytest.mark.parametrize(
    ("way", "body", "cause"),
    [
        ("traced", "self.kept[0] += x[0]; return self.kept + x", "own state 'kept'"),
        ("scripted", "y = x + self.kept; self.kept.add_(1); return y", "own state 'kept'"),
        ("exported", "self.kept.add_(x); return self.kept + x", "own state"),
        ("traced", "return x + x.data.add_(1)", "holds as a constant"),
        ("eager", "y = x + 1; y.data.mul_(2); return y", "only for the example"),
        ("eager", CODES + f"{RELU6}; return v.dequantize()", "only for the example"),
        ("exported", "y = x + 1; y.data = x * 3; return y", "assigns to a tensor's `.data`"),
        ("eager", "return x + x.data", "only for the example"),
        ("eager", "return x * x.max().item()", "only for the example"),
        ("traced", "y = x + 1; y[:, 1:] += y[:, :-1]; return y", "part of what it reads"),
        ("traced", "y = x + 1; y.unfold(0, 2, 1).add_(1); return y", "more than once"),
        ("scripted", "ys = [1, 2]; ys.reverse(); return x * ys[0]", "change of a list"),
    ],
)
def test_other_writes_are_refused(torch, way, body, cause):
    with pytest.raises(qopt.Error, match=cause):
        read(torch, body, way)


@pytest.mark.parametrize(
    "body",
    [
        "y = x + 1; y.data.mul_(2); return y",
        "y = x + 1; y.data[0] = x[1]; return y",
        "y = x + 1; y.data = x * 3; return y",
        "y = torch.tensor([1.0, 2, 3, 4]); y[:2] += x[0, :2]; return y",
        "y = torch.zeros(4, 4); y[[0, 2]] = x[:2]; return y",
        "y = x + 1; y.view(torch.int32)[0] = 0; return y",
    ],
)
@pytest.mark.parametrize("way", ["eager", "exported"])
def test_odd_writes_are_right_or_refused(torch, way, body):
    try:
        module = read(torch, body, way)
    except qopt.Error:
        return
    assert_same(torch, body, module)


VIEWS = [".t()", ".reshape(-1).view(4, 4)", ".contiguous()", ".detach()", ".clone()", "[:]"]
PARTS = ["[1]", "[:, 2]", ".diagonal()", ".unbind(1)[3]", ".split(1)[2][0]", ".reshape(-1)[1::4]"]
WRITES = [
    "{}.copy_({})",
    "{}.add_({})",
    "{}.fill_(2.0)",
    "{}.relu_()",
    "{}.masked_fill_({} > 0, 1)",
]


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(torch, seed):
    pick, names = random.Random(seed).choice, ["x", "a", "b"]
    lines = ["a = torch.ones(4, 4)", "b = x * 2"]
    for step in range(6):
        lines.append(f"v{step} = {pick(names)}{pick(VIEWS)}")
        names.append(f"v{step}")
        target, source = (pick(names) + pick(PARTS) for _ in range(2))
        lines.append(pick(WRITES).format(target, source + ".clone()"))
    body = "; ".join([*lines, "return " + ", ".join(names)])
    assert_same(torch, body, read(torch, body, pick(["traced", "scripted"])))
