"""What the package offers. Importing its modules defines the op and the peer."""

from xdsl.ir import Dialect
from xdsl.universe import Universe

from . import ops, passes, runtime

__all__ = ["UNIVERSE", "ops", "passes", "runtime"]

UNIVERSE = Universe(
    all_dialects={"npu": lambda: Dialect("npu", [ops.MulAddOp])},
    all_passes={"fuse-mul-add": lambda: passes.FuseMulAdd},
)
