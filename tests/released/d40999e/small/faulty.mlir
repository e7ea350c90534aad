builtin.module {
  func.func @main(%0: tensor<1x1x1x1xsi8> {qopt.name = "x0"}) -> (tensor<1x1x1x1xf32> {qopt.name = "y"}) {
    %1 = onnx.Constant dense<-13> : tensor<1x1x1x1xsi8>
    %2 = onnx.Constant dense<3.0> : tensor<f64>
    %3 = torch.quantized.conv(%0, %1, %2) {kernel_shape = [1, 1], pads = [0, 0, 0, 0], x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>, w_quant = #torch.quant<scale = 1.0 : f32, zero_point = 0 : si8>} : tensor<1x1x1x1xf32>
    func.return %3 : tensor<1x1x1x1xf32>
  }
}
