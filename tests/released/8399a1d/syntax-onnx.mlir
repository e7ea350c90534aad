builtin.module {
  func.func @constants() {
    %matrix = onnx.Constant dense<[[1, -2], [3, 4]]> : tensor<2x2xsi8>
    %splat = onnx.Constant dense<0.1> : tensor<3xf32> loc("/conv1/scale")
    %zeros = onnx.Constant dense<[0.0, -0.0]> : tensor<2xf32>
    %infinite = onnx.Constant dense<[0xFF800000, 0x7FC00000]> : tensor<2xf32>
    %flags = onnx.Constant dense<[true, false]> : tensor<2xi1>
    func.return
  }
  func.func @elementwise(%x: tensor<?x3xf32>, %s: tensor<f32>) {
    %sum = onnx.Add(%x, %s) : tensor<?x3xf32>
    %product = onnx.Mul(%x, %x) : tensor<?x3xf32>
    %relu = onnx.Relu(%x) : tensor<?x3xf32>
    %clip = onnx.Clip(%x, none, %s) : tensor<?x3xf32>
    %cast = onnx.Cast(%x) : tensor<?x3xsi32>
    func.return
  }
  func.func @layers(%x: tensor<1x4x8xf32>, %w: tensor<4x2x3xf32>, %b: tensor<4xf32>, %m: tensor<8x4xf32>) {
    %conv = onnx.Conv(%x, %w, %b) {strides = [2], pads = [0, 1], group = 2} : tensor<1x4x4xf32>
    %up = onnx.ConvTranspose(%x, %w) {strides = [2], output_padding = [1]} : tensor<1x2x18xf32>
    %product = onnx.MatMul(%x, %m) : tensor<1x4x4xf32>
    %gemm = onnx.Gemm(%m, %m, %b) {alpha = 0.5, transA = true} : tensor<4x4xf32>
    %max = onnx.MaxPool(%x) {kernel_shape = [3], auto_pad = "SAME_UPPER"} : tensor<1x4x8xf32>
    %mean = onnx.AveragePool(%x) {kernel_shape = [3], strides = [2], ceil_mode = true} : tensor<1x4x4xf32>
    %global_max = onnx.GlobalMaxPool(%x) : tensor<1x4x1xf32>
    %global_mean = onnx.GlobalAveragePool(%x) : tensor<1x4x1xf32>
    func.return
  }
  func.func @movement(%x: tensor<2x3xsi8>) {
    %shape = onnx.Constant dense<[3, -1]> : tensor<2xsi64>
    %pads = onnx.Constant dense<[0, 1, 0, 2]> : tensor<4xsi64>
    %same = onnx.Identity(%x) : tensor<2x3xsi8>
    %reshaped = onnx.Reshape(%x, %shape) : tensor<3x2xsi8>
    %flat = onnx.Flatten(%x) {axis = 0} : tensor<1x6xsi8>
    %turned = onnx.Transpose(%x) {perm = [1, 0]} : tensor<3x2xsi8>
    %joined = onnx.Concat(%x, %x, %x) {axis = -1} : tensor<2x9xsi8>
    %padded = onnx.Pad(%x, %pads) {mode = "edge"} : tensor<2x6xsi8>
    func.return
  }
  func.func @quantized(%x: tensor<1x2x2xui8>, %w: tensor<2x2x1xui8>, %m: tensor<2x2xui8>, %s: tensor<f32>, %z: tensor<ui8>, %each: tensor<2xf32>, %b: tensor<2xsi32>) {
    %real = onnx.DequantizeLinear(%w, %each) {axis = 0} : tensor<2x2x1xf32>
    %codes = onnx.QuantizeLinear(%real, %s, %z) : tensor<2x2x1xui8>
    %conv = onnx.QLinearConv(%x, %s, %z, %w, %each, %z, %s, %z, %b) : tensor<1x2x2xui8>
    %product = onnx.QLinearMatMul(%x, %s, %z, %m, %each, %z, %s, %z) : tensor<1x2x2xui8>
    %conv_sums = onnx.ConvInteger(%x, %w, none, %z) : tensor<1x2x2xsi32>
    %sums = onnx.MatMulInteger(%x, %m, %z) : tensor<1x2x2xsi32>
    %gemm = onnx.QGemm(%m, %s, %z, %m, %s, %z, %b) {transB = true} : tensor<2x2xf32>
    %sum = onnx.QLinearAdd(%x, %s, %z, %m, %s, none, %s) : tensor<1x2x2xui8>
    %mean = onnx.QLinearGlobalAveragePool(%x, %s, %z, %s, %z) : tensor<1x2x1xui8>
    func.return
  }
}
