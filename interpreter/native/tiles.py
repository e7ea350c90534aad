"""The variants of the product kernel, and how it divides its work."""

from dataclasses import dataclass
from typing import Literal

from .rescales import Fixed, Float

ROWS = 6
TILES_PER_TASK = 8
ROWS_PER_TASK = TILES_PER_TASK * ROWS


@dataclass(frozen=True)
class Tile:
    dot: Literal["bytes", "pairs", "words", "depthwise", "two taps", "four taps"]
    """One int32 lane sums four uint8 x int8 products, or those as two pairs that saturate int16, or
    two int16 products. In a depthwise layer it takes one product, or those of neighbouring
    taps: two as int16, or four as bytes."""
    vectors: int
    lanes: int
    rescale: Fixed | Float | None
    codes: str = "uint8"
    """Or int16. The other signedness is flipped to these."""
    sums: str = "int32"

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def interleaves(self) -> bool:
        """Interleaving taps leaves the channels in `packed_order`."""
        return self.dot in ("two taps", "four taps")


def blocks(positions: int) -> int:
    """The last block also takes what is less than a tile, so the weights are not read for that."""
    return max((positions - ROWS) // ROWS_PER_TASK + 1, 1)
