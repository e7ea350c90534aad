"""Choosing the subject that `--against` or `--against-command` names."""

import os
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from ...errors import Error
from ...formats import open_file, read_source
from ...formats.mlir.pass_logs import find_dumps
from ...peers.registry import find_peer, is_peer, peer_names
from ...text import printable
from .bisect import check_dumps
from .other_model import check_file
from .report import Report
from .runtime import check_peer
from .samples import Samples


def check_against(
    module: ModuleOp,
    against: str | os.PathLike[str] | ModuleOp | None,
    command: str | None,
    samples: Samples,
    time_limit: float,
    isolate: bool,
) -> Report:
    if command is not None or is_peer(against):
        peer = find_peer(str(against), command, time_limit)
        peer.expect(module)
        if samples.inputs is None and samples.data is None:
            samples = replace(samples, inputs=peer.format.made_up_inputs(module))
        return check_peer(module, peer, samples, isolate)
    if isolate or against is None:
        raise Error("only the layers of a peer or a command can be isolated")
    if isinstance(against, ModuleOp):
        return check_file(module, lambda _: against, "the other module", samples)
    if isinstance(against, str) and not os.path.exists(against):
        raise Error(f"{printable(against)}: it is neither a file, nor one of {peer_names()}")
    if dumps := find_dumps(os.fspath(against)):
        name = printable(os.fspath(against), 1000)
        return check_dumps(module, dumps, name, samples.repeatable(), samples.quiet)
    source = open_file(against)
    return check_file(
        module, lambda shapes: read_source(replace(source, shapes=shapes)), source.name, samples
    )
