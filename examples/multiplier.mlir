// A convolution whose multiplier, x_scale * w_scale / y_scale = 0.052 * 2.39 / 0.112, is 1.11.
// QNNPACK refused it for being above 1, while FBGEMM ran it. qopt lowers any multiplier.

func.func @main(%x: tensor<1x1x8x8xui8> {qopt.name = "x"})
    -> (tensor<1x2x6x6xui8> {qopt.name = "y"}) {
  %x_scale = onnx.Constant dense<0.052> : tensor<f32>
  %x_zero = onnx.Constant dense<128> : tensor<ui8>
  %w = onnx.Constant dense<[
    [[[0, 0, 0], [1, 0, -1], [0, 0, 0]]],
    [[[0, 1, 0], [0, -1, 0], [0, 1, 0]]]
  ]> : tensor<2x1x3x3xsi8>
  %w_scale = onnx.Constant dense<2.39> : tensor<f32>
  %w_zero = onnx.Constant dense<0> : tensor<si8>
  %y_scale = onnx.Constant dense<0.112> : tensor<f32>
  %y_zero = onnx.Constant dense<128> : tensor<ui8>
  %y = onnx.QLinearConv(%x, %x_scale, %x_zero, %w, %w_scale, %w_zero, %y_scale, %y_zero)
      : tensor<1x2x6x6xui8> loc("conv")
  func.return %y : tensor<1x2x6x6xui8>
}
