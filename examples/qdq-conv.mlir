// A QDQ convolution with a Relu, as quantization-aware training exports it: the weights are still
// floats, with a scale for each output channel. docs/tutorial.md follows it through the passes.

func.func @main(%x: tensor<1x2x8xui8>) -> tensor<1x2x7xui8> {
  %x_scale = onnx.Constant dense<0.25> : tensor<f32>
  %x_zero = onnx.Constant dense<128> : tensor<ui8>
  %x_real = onnx.DequantizeLinear(%x, %x_scale, %x_zero) : tensor<1x2x8xf32>
  %trained = onnx.Constant dense<[[[1.0, -0.4], [0.3, 0.7]], [[0.1, 0.2], [-0.3, 0.05]]]> : tensor<2x2x2xf32>
  %w_scale = onnx.Constant dense<[0.0625, 0.015625]> : tensor<2xf32>
  %w = onnx.QuantizeLinear(%trained, %w_scale) {axis = 0} : tensor<2x2x2xsi8>
  %w_real = onnx.DequantizeLinear(%w, %w_scale) {axis = 0} : tensor<2x2x2xf32>
  %bias = onnx.Constant dense<[1.5, -0.25]> : tensor<2xf32>
  %sums = onnx.Conv(%x_real, %w_real, %bias) : tensor<1x2x7xf32> loc("conv")
  %relu = onnx.Relu(%sums) : tensor<1x2x7xf32>
  %y_scale = onnx.Constant dense<0.375> : tensor<f32>
  %y = onnx.QuantizeLinear(%relu, %y_scale) : tensor<1x2x7xui8>
  func.return %y : tensor<1x2x7xui8>
}
