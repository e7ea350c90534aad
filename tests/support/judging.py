"""The judge of peers, without their processes and without a search for causes."""

import qopt
from qopt.analysis.judging.peer_reference import PeerReference
from qopt.analysis.judging.peer_verdicts import assess
from qopt.analysis.layers.cuts import layers_between
from qopt.dialects.program import entry


def verdict_on(model, inputs, result):
    """That on a peer whose whole answer is `result`."""

    function = entry(qopt.load(model))
    (layer,) = layers_between(function, [])
    written = layer.source.trace(dict(zip(function.args, inputs.values(), strict=True)))
    reference = PeerReference(layer.source, written)
    finding = assess(result, reference, written[layer.source.output])
    return "wrong" if finding.wrong.any() else finding.note or "right"
