builtin.module {
  func.func @main(%n: tensor<si64>, %c: tensor<i1>, %x: tensor<1x2xui8>) -> (tensor<1x2xui8>, tensor<2x2xsi8>) {
    %outer = onnx.Constant dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>
    %y = onnx.Loop(%n, %c, %x) ({
    ^bb0(%i: tensor<si64>, %go: tensor<i1>, %v: tensor<1x2xui8>):
      %k = onnx.Constant dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>
      %0 = qint.matmul(%v, %k) : tensor<1x2xsi32>
      %q = qint.rescale(%0) {shift = 32 : si32, multiplier = 1288490240 : si32} : tensor<1x2xui8>
      onnx.Yield %go, %q : tensor<i1>, tensor<1x2xui8>
    }) {carried = 1} : tensor<1x2xui8>
    func.return %y, %outer : tensor<1x2xui8>, tensor<2x2xsi8>
  }
}
