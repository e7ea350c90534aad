#!/bin/sh
# Written by qopt check --reduce. Exits with 1 while the fault is there.
# Files: model.onnx faulty.mlir inputs.npz expected.npz got.npz reproduce.sh
# Cause: bias-rounded: channel 0: bias 2.75 (scale 0.25) was rounded to the accumulator's grid of 0.5, and became 3
here=$(dirname -- "$0")
exec qopt check "$here"/model.onnx --input "$here"/inputs.npz --against "$here"/faulty.mlir "$@"
