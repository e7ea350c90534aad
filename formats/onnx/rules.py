"""ONNX's rules, with which every reader's importer works.

Those that need the onnx library load it when they are first used.
"""

from xdsl.ir import SSAValue

from ...dialects.onnx.borrowed import BorrowedOp
from ..building.importer import Known, Read, Rules
from ..building.node import Node, Result
from .rewrites import REWRITES, all_rewrites
from .upgrades import upgrade


def _infer(node: Node, known: Known) -> list[Result]:
    from .inference import infer_results

    return infer_results(node, known)


def _borrow(node: Node, known: Known, stream: int, is_sound: bool, is_declined: bool) -> BorrowedOp:
    from .borrowing import borrow, check_declined

    op = borrow(node, known, stream, is_sound)
    if is_declined:
        check_declined(op, known)
    return op


def _expand(op: BorrowedOp, read: Read) -> list[SSAValue] | None:
    from .definitions import expand

    return expand(op, read)


ONNX_RULES = Rules(upgrade, REWRITES, all_rewrites, _infer, _borrow, _expand)
