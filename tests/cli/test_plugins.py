"""Passes from a Python file, and from an installed package."""

from pathlib import Path

import pytest

MODEL = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = onnx.Relu(%x) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
"""
PLUGIN = """from __future__ import annotations
from dataclasses import dataclass
from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass
from qopt.passes.clean_up import CleanUp
@dataclass(frozen=True)
class Rename(ModulePass):
    name = "rename"
    to: str = "other"
    def apply(self, ctx, op):
        op.body.block.first_op.sym_name = StringAttr(self.to)
"""
IN_A_PATTERN = """from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern
class Crash(RewritePattern):
    def match_and_rewrite(self, op, rewriter):
        {}["key"]
class Rename(ModulePass):
    name = "rename"
    def apply(self, ctx, op):
        PatternRewriteWalker(Crash()).rewrite_module(op)
"""


def test_passes_of_several_files_run_with_their_options(qopt_opt):
    Path("a.py").write_text(PLUGIN)
    Path("b.py").write_text(PLUGIN.replace('"rename"', '"again"').replace("other", "last"))
    flags = [f"--load-pass-plugin={path}" for path in ("a.py", "b.py", "./a.py")]
    assert "@mine" in qopt_opt(*flags, "-p", "again,rename{to=mine}", stdin=MODEL).out
    assert "@last" in qopt_opt(*flags, "-p", "rename,clean-up,again", stdin=MODEL).out
    assert qopt_opt("-p", "rename", stdin=MODEL).is_refusal("unknown pass 'rename'")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, ["a.py", "No such file"]),
        ("\ndef f(:", ["a.py:2:", "SyntaxError"]),
        ("\n\nimport absent_package", ["a.py:3:", "absent_package"]),
        ("raise SystemExit(0)", ["a.py:1:", "SystemExit"]),
        ("", ["a.py", "no ModulePass"]),
        (PLUGIN.replace("def apply", "def run"), ["a.py", "'apply'"]),
        (PLUGIN.replace('"rename"', '"clean-up"'), ["a.py", "already", "clean-up"]),
        (PLUGIN.replace('"rename"', '"fold-batch-norm"'), ["a.py", "already"]),
        (PLUGIN + "class Twin(Rename):\n    name = 'rename'", ["a.py", "two passes"]),
        (PLUGIN.replace("self.to", "1 / 0"), ["a.py:11:", "rename failed", "ZeroDivision"]),
        (IN_A_PATTERN, ["a.py:5:", "KeyError"]),
    ],
    ids=range(11),
)
def test_a_bad_plugin_gets_one_line(qopt_opt, text, words):
    if text is not None:
        Path("a.py").write_text(text)
    done = qopt_opt("--load-pass-plugin", "a.py", "-p", "rename", stdin=MODEL)
    assert done.is_refusal(*words) and done.err.count("\n") == 1, done


def test_two_files_cannot_share_a_name(qopt_opt):
    for path in ("a.py", "b.py"):
        Path(path).write_text(PLUGIN)
    done = qopt_opt("--load-pass-plugin=a.py", "--load-pass-plugin=b.py", stdin=MODEL)
    assert done.is_refusal("b.py", "already")


def test_entry_points_are_asked_only_for_an_unknown_name(qopt_opt, monkeypatch, tmp_path):
    def install(name, text):
        Path(f"{name}.py").write_text(text)
        (folder := Path(f"{name}-1.dist-info")).mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[xdsl.universe]\n{name} = {name}:ALL\n")
        monkeypatch.syspath_prepend(tmp_path)

    offer = (
        "from xdsl.universe import Universe\nALL = Universe(all_passes={'rename': lambda: Rename})"
    )
    install("broken_passes", "open('asked', 'w').close(); 1 / 0")
    install("first_passes", PLUGIN + offer)
    assert qopt_opt("-p", "clean-up", stdin=MODEL).status == 0 and not Path("asked").exists()
    assert "@other" in qopt_opt("-p", "rename", stdin=MODEL).out
    assert qopt_opt("-p", "absent", stdin=MODEL).is_refusal("absent", "broken_passes")
    install("second_passes", PLUGIN + offer)
    assert qopt_opt("-p", "rename", stdin=MODEL).is_refusal("first_passes", "second_passes")
