"""What an op is for, whichever dialect it is in. Passes and the checker ask this, not its class."""

from xdsl.traits import OpTrait


class Quantizes(OpTrait):
    """Rounds its first operand, a float, to codes on a grid that it is given."""


class Dequantizes(OpTrait):
    """Gives the real values of its first operand's codes."""


class Clamps(OpTrait):
    """Limits its first operand to an interval."""


class Product(OpTrait):
    """Sums products of two tensors' elements: a convolution or a matrix product."""


class Pools(OpTrait):
    """Reduces each window of an image to one element."""


class Borrowed(OpTrait):
    """Is run by another library, so qopt neither lowers it nor vouches for it."""
