builtin.module {
  func.func @edges(%x: tensor<?x2xf32>) {
    %codes = qint.quantize(%x) {zero_point = 10, max = 127, scale = 0.5 : f32} : tensor<?x2xui8>
    %real = qint.dequantize(%codes) {scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 10, bias = 2.75} : tensor<?x2xf32>
    func.return
  }
  func.func @arithmetic(%x: tensor<1x2x4xui8>, %w: tensor<2x1x3xsi8>, %m: tensor<4x2xsi8>, %z: tensor<ui8>, %bias: tensor<2x1xsi32>) {
    %conv = qint.conv(%x, %w, %z, none, %bias) {pads = [1, 1], group = 2} : tensor<1x2x4xsi32> loc("conv1")
    %up = qint.conv(%x, %w) {transposed = true} : tensor<1x1x6xsi64>
    %product = qint.matmul(%x, %m, %z) : tensor<1x2x2xsi32>
    %scaled = qint.rescale(%conv) {rounding = "half_away", shift = 31, multiplier = 1518500250, offset = -3} : tensor<1x2x4xsi8>
    %sum = qint.add(%x, %scaled) {min = 0, shift = 2, a_zero_point = 10, b_multiplier = 3} : tensor<1x2x4xsi16>
    %mean = qint.average_pool(%x) {zero_point = 3, x_zero_point = 10} : tensor<1x2x1xui8>
    func.return
  }
}
