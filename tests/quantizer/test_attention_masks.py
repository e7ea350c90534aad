"""A MobileBERT-style attention block keeps its pattern, however its mask is written."""

import numpy as np
import pytest

import qopt
from support.effort import some

TOKENS, WIDTH, HEADS = 8, 16, 2
LARGEST = float(np.finfo(np.float32).max)
FORMS = ("mul", "several", "add", "input", "fill")
# 0 * inf is NaN, so no model multiplies by an infinity.
MASKS = [
    (form, huge)
    for form in FORMS
    for huge in (-LARGEST, -1e9, -1e4, -np.inf)
    if np.isfinite(huge) or form not in ("mul", "several")
]


def sentences(form, huge, seed):
    random = np.random.default_rng(seed)
    for length in (8, 3, 5, 7, 4, 6):
        mask = np.float32(np.arange(TOKENS) < length).reshape(1, 1, 1, TOKENS)
        yield {
            "x": np.float32(random.normal(size=(1, TOKENS, WIDTH))),
            "mask": np.float32(np.where(mask, 0, huge)) if form == "input" else mask,
        }


def block(torch, form, huge):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.register_buffer("several", torch.full((TOKENS,), huge))
            self.register_buffer("causal", torch.full((TOKENS, TOKENS), huge).triu(1))

        def forward(self, x, mask):
            q, k, v = (
                layer(x).view(1, TOKENS, HEADS, -1).transpose(1, 2)
                for layer in (self.q, self.k, self.v)
            )
            scores = q @ k.transpose(-1, -2) * 1.5
            if form == "fill":
                scores = scores.masked_fill(mask == 0, huge)
            elif form in ("add", "input"):
                scores = scores + (self.causal if form == "add" else mask)
            else:
                scores = scores + (1.0 - mask) * (huge if form == "mul" else self.several)
            pattern = scores.softmax(-1)
            return self.out((pattern @ v).transpose(1, 2).reshape(1, TOKENS, WIDTH)) + x, pattern

    torch.manual_seed(0)
    return Attention().eval()


@pytest.mark.parametrize(("form", "huge"), MASKS)
def test_the_pattern_survives(form, huge, quantized, peer_module):
    torch = peer_module("torch")
    model, data = block(torch, form, huge), list(sentences(form, huge, 0))
    module = qopt.from_torch(model, tuple(map(torch.tensor, data[0].values())))
    # A range's clipping is not the subject here, so the same tokens come back under other masks.
    trials = [a | {"mask": b["mask"]} for a, b in zip(data, data[::-1], strict=True)]
    for observer in some(("histogram", "minmax", "percentile"), 3):
        result = quantized(module, data, observer=observer)
        products = [n for n in result.nodes.values() if n.op_type in ("MatMul", "Gemm")]
        assert len(products) == 6
        assert all(result.operand(n.name, 0) and result.operand(n.name, 1) for n in products)
        for sample in trials:
            expected = [t.detach().numpy() for t in model(*map(torch.tensor, sample.values()))]
            output, pattern = result.run(sample)
            assert not pattern[expected[1] == 0].any()
            # A ruined mask makes the pattern uniform, which is off by tenths.
            np.testing.assert_allclose(pattern, expected[1], atol=0.04)
            np.testing.assert_allclose(output, expected[0], atol=0.08)
