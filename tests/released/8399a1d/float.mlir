func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"}) -> tensor<?x2x4x4xf32> {
  %w = onnx.Constant dense<[[[[0.5]], [[-1.0]], [[0.3]]], [[[0.1]], [[0.2]], [[-0.7]]]]> : tensor<2x3x1x1xf32>
  %gain = onnx.Constant dense<[4.0, 1.0]> : tensor<2xf32>
  %shift = onnx.Constant dense<[1.0, 0.5]> : tensor<2xf32>
  %sums = onnx.Conv(%x, %w) {strides = [4, 4]} : tensor<?x2x4x4xf32> loc("conv")
  %y = onnx.BatchNormalization(%sums, %gain, %shift, %shift, %gain) : tensor<?x2x4x4xf32>
  return %y : tensor<?x2x4x4xf32>
}
