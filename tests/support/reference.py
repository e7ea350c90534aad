"""The naive evaluator in other number systems."""

from fractions import Fraction

import numpy as np

from qopt.checks.conform.cases.reference import Reference

rationals = np.frompyfunc(Fraction, 1, 1)


class Exact(Reference):
    """Evaluates in rationals."""

    def real(self, values):
        return np.asarray(rationals(np.asarray(values).astype(object)), object)


class Magnitudes(Reference):
    """Evaluates without cancellation. Float errors are proportional to these values."""

    def real(self, values):
        return np.abs(super().real(values))

    def Clip(self, x, *bounds):
        return x + sum(bound for bound in bounds if bound is not None)
