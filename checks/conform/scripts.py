"""A Python script that holds a minimal case and runs it on the peer, without qopt."""

import re
from pprint import pformat

import numpy as np

from ...numerics.arrays import Array
from ...peers.peer import Peer
from .minimal_cases import MinimalCase

STILL_THERE = "the fault is there"

_IMPORT = re.compile(r"^(?:import|from) .*\n+", re.MULTILINE)
_SCRIPT = """\
# Exits with 1 while the fault is there.
{imports}

model = {model}
inputs = {inputs}
expected = {expected}

{code}


with tempfile.TemporaryDirectory() as folder:
    (path := Path(folder, "{file}")).write_bytes(model)
    try:
        outputs = prepare(path)(inputs)
        actual = {{name: np.asarray(outputs[name]) for name in expected}}
    except ImportError:
        raise
    except Exception as error:
        sys.exit(f"{{error}}\\n{still_there}: it gives no result")
for name, array in expected.items():
    print(f"{{name}}, expected:\\n{{array}}\\n{{name}}, actual:\\n{{actual[name]}}", flush=True)
    if (actual[name].shape, actual[name].dtype) != (array.shape, array.dtype):
        sys.exit(f"{still_there}: {{name}} has another shape or type")
"""
_COMPARISON = """\
got, wanted = (float(arrays[{name!r}].flat[{index}]) for arrays in (actual, expected))
if not abs(got - wanted) <= {tolerance:.3g}:  # Half of the error that was seen, at most.
    sys.exit(f"{still_there}: element {index} is {{got}}, not {{wanted}}")
"""


def script(peer: Peer, minimal: MinimalCase) -> str:
    model = minimal.model
    expected = model.as_given(model.outputs, minimal.expected)
    code, source = peer.script(), peer.format.as_python(model.data)
    modules = ("sys", "tempfile", "numpy as np", source.partition(".")[0])
    imports = {line.strip() for line in _IMPORT.findall(code)} | {"from pathlib import Path"}
    text = _SCRIPT.format(
        imports="\n".join(sorted(imports | {f"import {module}" for module in modules})),
        model=source,
        inputs=_arrays(model.feeds(minimal.inputs)),
        expected=_arrays(expected),
        code=_IMPORT.sub("", code).strip(),
        file=model.file,
        still_there=STILL_THERE,
    )
    if minimal.worst is None:
        return text
    name, index = minimal.worst
    got, wanted = (float(x[name].flat[index]) for x in (minimal.got, minimal.expected))
    marks = {key: np.zeros(array.shape) for key, array in minimal.expected.items()}
    marks[name].flat[index] = 1
    key = model.key(name, model.outputs[name])
    return text + _COMPARISON.format(
        name=key,
        index=int(model.as_given(model.outputs, marks)[key].argmax()),
        tolerance=abs(got - wanted) / 2 if np.isfinite(got) else abs(wanted) / 2,
        still_there=STILL_THERE,
    )


def _arrays(arrays: dict[str, Array]) -> str:
    lines = ["{"]
    for name, array in arrays.items():
        # The shortest digits that give each float32 back.
        values = array.astype(str).astype(float) if array.dtype.kind == "f" else array
        text = pformat(values.ravel().tolist(), width=90, compact=True).replace("\n", "\n       ")
        text = text.replace("inf", "np.inf").replace("nan", "np.nan")
        lines.append(
            f"    {name!r}: np.array({text}, {array.dtype.name!r}).reshape({array.shape}),"
        )
    return "\n".join([*lines, "}"])
