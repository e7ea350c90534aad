// QLinearConv with a weight scale and zero point for each output channel. The accumulator and the
// int32 bias are then per-channel too: channel c of the bias counts steps of x_scale * w_scale[c].
// torch-mlir adds that bias without scaling it.

func.func @main(%x: tensor<1x2x7x7xui8> {qopt.name = "x"})
    -> (tensor<1x3x6x6xui8> {qopt.name = "y"}) {
  %x_scale = onnx.Constant dense<0.02> : tensor<f32>
  %x_zero = onnx.Constant dense<120> : tensor<ui8>
  %w = onnx.Constant dense<[
    [[[67, -48], [-79, -41]], [[-18, 62], [-10, -82]]],
    [[[-34, 20], [62, 45]], [[98, -63], [76, -89]]],
    [[[11, -46], [-60, 31]], [[-39, 12], [-48, -70]]]
  ]> : tensor<3x2x2x2xsi8>
  %w_scale = onnx.Constant dense<[0.011, 0.004, 0.007]> : tensor<3xf32>
  %w_zero = onnx.Constant dense<[0, 3, -5]> : tensor<3xsi8>
  %y_scale = onnx.Constant dense<0.05> : tensor<f32>
  %y_zero = onnx.Constant dense<128> : tensor<ui8>
  %bias = onnx.Constant dense<[4000, -9000, 650]> : tensor<3xsi32>
  %y = onnx.QLinearConv(%x, %x_scale, %x_zero, %w, %w_scale, %w_zero, %y_scale, %y_zero, %bias)
      : tensor<1x3x6x6xui8> loc("conv")
  func.return %y : tensor<1x3x6x6xui8>
}
