builtin.module {
  func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"}) -> tensor<?x2x4x4xf32> {
    %0 = onnx.Constant dense<[0.015748011, 0.005511783]> : tensor<2xf32> loc("conv_weight_scale")
    %1 = onnx.Constant dense<0> : tensor<2xsi8> loc("conv_weight_zero_point")
    %2 = onnx.Constant dense<[[[[64]], [[-127]], [[38]]], [[[18]], [[36]], [[-127]]]]> : tensor<2x3x1x1xsi8> loc("conv_weight_quantized")
    %3 = onnx.DequantizeLinear(%2, %0, %1) {axis = 0} : tensor<2x3x1x1xf32> loc("conv_weight_DequantizeLinear")
    %4 = onnx.Constant dense<[0.00043016515, 0.00015055724]> : tensor<2xf32> loc("conv_bias_scale")
    %5 = onnx.Constant dense<0> : tensor<2xsi32> loc("conv_bias_zero_point")
    %6 = onnx.Constant dense<[-2323, -1]> : tensor<2xsi32> loc("conv_bias_quantized")
    %7 = onnx.DequantizeLinear(%6, %4, %5) {axis = 0} : tensor<2xf32> loc("conv_bias_DequantizeLinear")
    %8 = onnx.Constant dense<0.027315523> : tensor<f32> loc("x_scale")
    %9 = onnx.Constant dense<143> : tensor<ui8> loc("x_zero_point")
    %10 = onnx.QuantizeLinear(%x, %8, %9) : tensor<?x3x16x16xui8> loc("x_QuantizeLinear")
    %11 = onnx.DequantizeLinear(%10, %8, %9) : tensor<?x3x16x16xf32> loc("x_DequantizeLinear")
    %y = onnx.Conv(%11, %3, %7) {strides = [4, 4]} : tensor<?x2x4x4xf32> loc("conv")
    func.return %y : tensor<?x2x4x4xf32>
  }
}
