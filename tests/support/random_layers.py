"""Models of one random layer."""

from qopt.checks.conform.cases.builder import Builder
from qopt.checks.conform.cases.graphs import LAYERS, finish, first_activation, name_of


def random_layer(seed, kind, **options):
    """One of `LAYERS` on integer inputs, so that it rounds once. Options are `Builder`'s."""
    g = Builder(seed, **options)

    def build():
        g.activations.append(x := first_activation(g))
        return finish(g, x, LAYERS[kind](g, x), may_stay_float=True)

    g.outputs.append(name_of(g.attempt(build)))
    return g.model(), g.inputs
