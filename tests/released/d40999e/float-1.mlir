builtin.module {
  func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"}) -> tensor<?x2x4x4xf32> {
    %0 = onnx.Constant dense<[[[[0.99999875]], [[-1.9999975]], [[0.59999925]]], [[[0.0999995]], [[0.199999]], [[-0.6999965]]]]> : tensor<2x3x1x1xf32> loc("conv")
    %1 = onnx.Constant dense<[-0.9999975, 2.4999813e-06]> : tensor<2xf32> loc("conv")
    %y = onnx.Conv(%x, %0, %1) {strides = [4, 4], qopt.quantize = true} : tensor<?x2x4x4xf32> loc("conv")
    func.return %y : tensor<?x2x4x4xf32>
  }
}
