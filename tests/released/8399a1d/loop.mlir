builtin.module {
  func.func @main(%n: tensor<si64>, %c: tensor<i1>, %x: tensor<1x2xui8>) -> (tensor<1x2xui8>, tensor<2x2xsi8>) {
    %outer = onnx.Constant dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>
    %y = onnx.Loop(%n, %c, %x) ({
    ^bb0(%i: tensor<si64>, %go: tensor<i1>, %v: tensor<1x2xui8>):
      %s = onnx.Constant dense<0.3> : tensor<f32>
      %k = onnx.Constant dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>
      %a = onnx.DequantizeLinear(%v, %s) : tensor<1x2xf32>
      %w = onnx.DequantizeLinear(%k, %s) : tensor<2x2xf32>
      %p = onnx.MatMul(%a, %w) : tensor<1x2xf32>
      %q = onnx.QuantizeLinear(%p, %s) : tensor<1x2xui8>
      onnx.Yield %go, %q : tensor<i1>, tensor<1x2xui8>
    }) {carried = 1} : tensor<1x2xui8>
    func.return %y, %outer : tensor<1x2xui8>, tensor<2x2xsi8>
  }
}
