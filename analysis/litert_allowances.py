"""What the kernels for .tflite files are allowed."""

from dataclasses import replace
from functools import partial

from .judging.allowances import Allowances
from .judging.litert import dynamic_steps, litert_slack
from .litert_bits import has_known_bits

_BOUNDS = Allowances(partial(litert_slack, xnnpack=False))

FIXED_POINT = replace(_BOUNDS, recognizes=partial(has_known_bits, _BOUNDS))
"""LiteRT's reference kernels, and tflite-micro."""
XNNPACK = replace(FIXED_POINT, slack=partial(litert_slack, xnnpack=True), regridded=dynamic_steps)
"""Those, and the delegate that LiteRT uses by default."""
