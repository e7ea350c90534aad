"""Running the TOSA export in the reference model and in IREE."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support.exports import FLAGS

COMMANDS = ("tosa-opt", "tosa-translate", "tosa_reference_model")


def _signless(x):
    return np.ascontiguousarray(x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x)


def in_reference_model(text, samples, outputs):
    """Validates the text, and gives the outputs for each list of inputs."""
    found = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def call(*command):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            # The reference model only warns of a REQUIRE that fails.
            said = done.stdout + done.stderr
            assert not done.returncode and "REQUIRE" not in said, said[:2000]

        (folder / "m.mlir").write_text(text)
        call("tosa-opt", "m.mlir", "--tosa-validate=strict-op-spec-alignment", "-o", "valid.mlir")
        call("tosa-translate", "--serialize", "m.mlir", "-o", "m.tosa")
        for inputs in samples:
            description = {
                "tosa_file": "m.tosa",
                "ifm_name": [f"TosaInput_{index}" for index in range(len(inputs))],
                "ifm_file": [f"x{index}.npy" for index in range(len(inputs))],
                "ofm_name": [f"TosaOutput_{index}" for index in range(outputs)],
                "ofm_file": [f"y{index}.npy" for index in range(outputs)],
            }
            (folder / "test.json").write_text(json.dumps(description))
            for file, x in zip(description["ifm_file"], inputs, strict=True):
                np.save(folder / file, _signless(x))
            call("tosa_reference_model", "--test_desc", "./test.json", "--tosa_level", "EIGHTK")
            found.append([np.load(folder / file) for file in description["ofm_file"]])
    return found


def in_iree(text, samples, outputs):
    from iree import compiler, runtime

    binary = compiler.compile_str(text, extra_args=FLAGS)
    main = runtime.load_vm_flatbuffer(binary, driver="local-sync").main
    results = [main(*map(_signless, inputs)) for inputs in samples]
    return [[np.array(y.to_host()) for y in (ys if outputs > 1 else [ys])] for ys in results]


def changed(found, expected):
    """How many elements have other bits."""
    found = found.astype(_signless(expected).dtype).reshape(expected.shape)
    bits = f"u{expected.itemsize}"
    return int(np.count_nonzero(found.view(bits) != expected.view(bits)))
