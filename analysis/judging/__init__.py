"""References, error bounds and verdicts. Importing a file of rules registers them."""

from . import choice_rules, float_rules, linear_rules, quantized_rules

__all__ = ["choice_rules", "float_rules", "linear_rules", "quantized_rules"]
