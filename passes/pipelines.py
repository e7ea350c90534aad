"""The passes by name, and the pipeline that joins them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline as parse_specs
from xdsl.utils.exceptions import ArgSpecParseError

from ..dialects import new_context
from ..dialects.program import snapshot, verify
from ..errors import Error
from ..numerics.targets import Target
from .broadcast_group_scales import BroadcastGroupScales
from .clean_up import CleanUp
from .convert_onnx_to_torch import ConvertOnnxToTorch
from .convert_torch_to_qint import ConvertTorchToQint
from .fold_constants import FoldConstants
from .fuse_quantized_ops import FuseQuantizedOps
from .list_float_ops import ListFloatOps


def lowering_passes(target: str | Target = "integer") -> list[ModulePass]:
    return [
        FoldConstants(),
        ConvertOnnxToTorch(),
        FuseQuantizedOps(),
        BroadcastGroupScales(),
        ConvertTorchToQint(target),
        CleanUp(),
        ListFloatOps(),
    ]


@dataclass(frozen=True)
class LowerToInteger(ModulePass):
    """The whole lowering: all the passes above, in that order."""

    name = "lower-to-integer"

    target: str = "integer"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for step in lowering_passes(self.target):
            run_pass(step, op)


PASSES: dict[str, type[ModulePass]] = {
    step.name: type(step) for step in (*lowering_passes(), LowerToInteger())
}


def parse_pipeline(
    text: str, others: Callable[[], Mapping[str, type[ModulePass]]] = dict
) -> list[ModulePass]:
    """The passes of `a,b{option=value}`, with `lower-to-integer` spelled out.

    `others` is asked only for a name that is not in `PASSES`.
    """
    passes: list[ModulePass] = []
    try:
        for spec in parse_specs(text):
            known = PASSES if spec.name in PASSES else {**PASSES, **others()}
            if spec.name not in known:
                raise Error(f"unknown pass '{spec.name}'; choose from {', '.join(known)}")
            step = known[spec.name].from_spec(spec)
            passes += lowering_passes(step.target) if isinstance(step, LowerToInteger) else [step]
    except ArgSpecParseError as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise Error(f"cannot read the pipeline '{text}': {cause}") from None
    except ValueError as error:
        raise Error(f"cannot read the pipeline '{text}': {error}") from None
    return passes


def run_pass(step: ModulePass, module: ModuleOp) -> None:
    """Apply a pass in place to a verified module, and verify what it leaves."""
    before = snapshot(module)
    step.apply(new_context(), module)
    try:
        verify(module, before)
    except Error as error:
        raise Error(f"{error} (after {step.name})") from None
