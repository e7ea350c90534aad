// RUN: %roundtrip

// CHECK-LABEL: @constants(
func.func @constants() {
  // CHECK-NEXT{LITERAL}: %matrix = onnx.Constant dense<[[1, -2], [3, 4]]> : tensor<2x2xsi8>
  %matrix = onnx.Constant dense<[[1, -2], [3, 4]]> : tensor<2x2xsi8>
  // CHECK-NEXT: %splat = onnx.Constant dense<0.1> : tensor<3xf32> loc("/conv1/scale")
  %splat = onnx.Constant dense<0.1> : tensor<3xf32> loc("/conv1/scale")
  // CHECK-NEXT: %zeros = onnx.Constant dense<[0.0, -0.0]> : tensor<2xf32>
  %zeros = onnx.Constant dense<[0.0, -0.0]> : tensor<2xf32>
  // CHECK-NEXT: %infinite = onnx.Constant dense<[0xFF800000, 0x7FC00000]> : tensor<2xf32>
  %infinite = onnx.Constant dense<[0xFF800000, 0x7FC00000]> : tensor<2xf32>
  // CHECK-NEXT: %flags = onnx.Constant dense<[true, false]> : tensor<2xi1>
  %flags = onnx.Constant dense<[true, false]> : tensor<2xi1>
  func.return
}

// CHECK-LABEL: @elementwise(
func.func @elementwise(%x: tensor<?x3xf32>, %s: tensor<f32>) {
  // CHECK-NEXT: %sum = onnx.Add(%x, %s) : tensor<?x3xf32>
  %sum = onnx.Add(%x, %s) : tensor<?x3xf32>
  // CHECK-NEXT: %product = onnx.Mul(%x, %x) : tensor<?x3xf32>
  %product = onnx.Mul(%x, %x) : tensor<?x3xf32>
  // CHECK-NEXT: %relu = onnx.Relu(%x) : tensor<?x3xf32>
  %relu = onnx.Relu(%x) : tensor<?x3xf32>
  // CHECK-NEXT: %clip = onnx.Clip(%x, none, %s) : tensor<?x3xf32>
  %clip = onnx.Clip(%x, none, %s) : tensor<?x3xf32>
  // CHECK-NEXT: %cast = onnx.Cast(%x) : tensor<?x3xsi32>
  %cast = onnx.Cast(%x) : tensor<?x3xsi32>
  func.return
}

// CHECK-LABEL: @layers(
func.func @layers(
    %x: tensor<1x4x8xf32>,
    %w: tensor<4x2x3xf32>,
    %b: tensor<4xf32>,
    %m: tensor<8x4xf32>) {
  // CHECK-NEXT: %conv = onnx.Conv(%x, %w, %b) {strides = [2], pads = [0, 1], group = 2} : tensor<1x4x4xf32>
  %conv = onnx.Conv(%x, %w, %b) {strides = [2], pads = [0, 1], group = 2} : tensor<1x4x4xf32>
  // CHECK-NEXT: %up = onnx.ConvTranspose(%x, %w) {strides = [2], output_padding = [1]} : tensor<1x2x18xf32>
  %up = onnx.ConvTranspose(%x, %w) {strides = [2], output_padding = [1]} : tensor<1x2x18xf32>
  // CHECK-NEXT: %product = onnx.MatMul(%x, %m) : tensor<1x4x4xf32>
  %product = onnx.MatMul(%x, %m) : tensor<1x4x4xf32>
  // CHECK-NEXT: %gemm = onnx.Gemm(%m, %m, %b) {alpha = 0.5, transA = true} : tensor<4x4xf32>
  %gemm = onnx.Gemm(%m, %m, %b) {alpha = 0.5, transA = true} : tensor<4x4xf32>
  // CHECK-NEXT: %max = onnx.MaxPool(%x) {kernel_shape = [3], auto_pad = "SAME_UPPER"} : tensor<1x4x8xf32>
  %max = onnx.MaxPool(%x) {kernel_shape = [3], auto_pad = "SAME_UPPER"} : tensor<1x4x8xf32>
  // CHECK-NEXT: %mean = onnx.AveragePool(%x) {kernel_shape = [3], strides = [2], ceil_mode = true} : tensor<1x4x4xf32>
  %mean = onnx.AveragePool(%x) {kernel_shape = [3], strides = [2], ceil_mode = true} : tensor<1x4x4xf32>
  // CHECK-NEXT: %global_max = onnx.GlobalMaxPool(%x) : tensor<1x4x1xf32>
  %global_max = onnx.GlobalMaxPool(%x) : tensor<1x4x1xf32>
  // CHECK-NEXT: %global_mean = onnx.GlobalAveragePool(%x) : tensor<1x4x1xf32>
  %global_mean = onnx.GlobalAveragePool(%x) : tensor<1x4x1xf32>
  func.return
}

// CHECK-LABEL: @movement(
func.func @movement(%x: tensor<2x3xsi8>) {
  // CHECK-NEXT: %shape = onnx.Constant dense<[3, -1]> : tensor<2xsi64>
  %shape = onnx.Constant dense<[3, -1]> : tensor<2xsi64>
  // CHECK-NEXT: %pads = onnx.Constant dense<[0, 1, 0, 2]> : tensor<4xsi64>
  %pads = onnx.Constant dense<[0, 1, 0, 2]> : tensor<4xsi64>
  // CHECK-NEXT: %same = onnx.Identity(%x) : tensor<2x3xsi8>
  %same = onnx.Identity(%x) : tensor<2x3xsi8>
  // CHECK-NEXT: %reshaped = onnx.Reshape(%x, %shape) : tensor<3x2xsi8>
  %reshaped = onnx.Reshape(%x, %shape) : tensor<3x2xsi8>
  // CHECK-NEXT: %flat = onnx.Flatten(%x) {axis = 0} : tensor<1x6xsi8>
  %flat = onnx.Flatten(%x) {axis = 0} : tensor<1x6xsi8>
  // CHECK-NEXT: %turned = onnx.Transpose(%x) {perm = [1, 0]} : tensor<3x2xsi8>
  %turned = onnx.Transpose(%x) {perm = [1, 0]} : tensor<3x2xsi8>
  // CHECK-NEXT: %joined = onnx.Concat(%x, %x, %x) {axis = -1} : tensor<2x9xsi8>
  %joined = onnx.Concat(%x, %x, %x) {axis = -1} : tensor<2x9xsi8>
  // CHECK-NEXT: %padded = onnx.Pad(%x, %pads) {mode = "edge"} : tensor<2x6xsi8>
  %padded = onnx.Pad(%x, %pads) {mode = "edge"} : tensor<2x6xsi8>
  func.return
}

// CHECK-LABEL: @quantized(
func.func @quantized(
    %x: tensor<1x2x2xui8>,
    %w: tensor<2x2x1xui8>,
    %m: tensor<2x2xui8>,
    %s: tensor<f32>,
    %z: tensor<ui8>,
    %each: tensor<2xf32>,
    %b: tensor<2xsi32>) {
  // CHECK-NEXT: %real = onnx.DequantizeLinear(%w, %each) {axis = 0} : tensor<2x2x1xf32>
  %real = onnx.DequantizeLinear(%w, %each) {axis = 0} : tensor<2x2x1xf32>
  // CHECK-NEXT: %codes = onnx.QuantizeLinear(%real, %s, %z) : tensor<2x2x1xui8>
  %codes = onnx.QuantizeLinear(%real, %s, %z) : tensor<2x2x1xui8>
  // CHECK-NEXT: %conv = onnx.QLinearConv(%x, %s, %z, %w, %each, %z, %s, %z, %b) : tensor<1x2x2xui8>
  %conv = onnx.QLinearConv(%x, %s, %z, %w, %each, %z, %s, %z, %b) : tensor<1x2x2xui8>
  // CHECK-NEXT: %product = onnx.QLinearMatMul(%x, %s, %z, %m, %each, %z, %s, %z) : tensor<1x2x2xui8>
  %product = onnx.QLinearMatMul(%x, %s, %z, %m, %each, %z, %s, %z) : tensor<1x2x2xui8>
  // CHECK-NEXT: %conv_sums = onnx.ConvInteger(%x, %w, none, %z) : tensor<1x2x2xsi32>
  %conv_sums = onnx.ConvInteger(%x, %w, none, %z) : tensor<1x2x2xsi32>
  // CHECK-NEXT: %sums = onnx.MatMulInteger(%x, %m, %z) : tensor<1x2x2xsi32>
  %sums = onnx.MatMulInteger(%x, %m, %z) : tensor<1x2x2xsi32>
  // CHECK-NEXT: %gemm = onnx.QGemm(%m, %s, %z, %m, %s, %z, %b) {transB = true} : tensor<2x2xf32>
  %gemm = onnx.QGemm(%m, %s, %z, %m, %s, %z, %b) {transB = true} : tensor<2x2xf32>
  // CHECK-NEXT: %sum = onnx.QLinearAdd(%x, %s, %z, %m, %s, none, %s) : tensor<1x2x2xui8>
  %sum = onnx.QLinearAdd(%x, %s, %z, %m, %s, none, %s) : tensor<1x2x2xui8>
  // CHECK-NEXT: %mean = onnx.QLinearGlobalAveragePool(%x, %s, %z, %s, %z) : tensor<1x2x1xui8>
  %mean = onnx.QLinearGlobalAveragePool(%x, %s, %z, %s, %z) : tensor<1x2x1xui8>
  func.return
}

// CHECK-LABEL: @functions(
func.func @functions(%x: tensor<2x3xf32>) {
  // CHECK-NEXT: %neg = onnx.Neg(%x) : tensor<2x3xf32>
  %neg = onnx.Neg(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %abs = onnx.Abs(%x) : tensor<2x3xf32>
  %abs = onnx.Abs(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %sign = onnx.Sign(%x) : tensor<2x3xf32>
  %sign = onnx.Sign(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %floor = onnx.Floor(%x) : tensor<2x3xf32>
  %floor = onnx.Floor(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %ceil = onnx.Ceil(%x) : tensor<2x3xf32>
  %ceil = onnx.Ceil(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %round = onnx.Round(%x) : tensor<2x3xf32>
  %round = onnx.Round(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %reciprocal = onnx.Reciprocal(%x) : tensor<2x3xf32>
  %reciprocal = onnx.Reciprocal(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %sqrt = onnx.Sqrt(%x) : tensor<2x3xf32>
  %sqrt = onnx.Sqrt(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %exp = onnx.Exp(%x) : tensor<2x3xf32>
  %exp = onnx.Exp(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %expm1 = onnx.Expm1(%x) : tensor<2x3xf32>
  %expm1 = onnx.Expm1(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %log = onnx.Log(%x) : tensor<2x3xf32>
  %log = onnx.Log(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %log1p = onnx.Log1p(%x) : tensor<2x3xf32>
  %log1p = onnx.Log1p(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %erf = onnx.Erf(%x) : tensor<2x3xf32>
  %erf = onnx.Erf(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %sin = onnx.Sin(%x) : tensor<2x3xf32>
  %sin = onnx.Sin(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %cos = onnx.Cos(%x) : tensor<2x3xf32>
  %cos = onnx.Cos(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %tan = onnx.Tan(%x) : tensor<2x3xf32>
  %tan = onnx.Tan(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %asin = onnx.Asin(%x) : tensor<2x3xf32>
  %asin = onnx.Asin(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %acos = onnx.Acos(%x) : tensor<2x3xf32>
  %acos = onnx.Acos(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %atan = onnx.Atan(%x) : tensor<2x3xf32>
  %atan = onnx.Atan(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %sinh = onnx.Sinh(%x) : tensor<2x3xf32>
  %sinh = onnx.Sinh(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %cosh = onnx.Cosh(%x) : tensor<2x3xf32>
  %cosh = onnx.Cosh(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %tanh = onnx.Tanh(%x) : tensor<2x3xf32>
  %tanh = onnx.Tanh(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %asinh = onnx.Asinh(%x) : tensor<2x3xf32>
  %asinh = onnx.Asinh(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %acosh = onnx.Acosh(%x) : tensor<2x3xf32>
  %acosh = onnx.Acosh(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %atanh = onnx.Atanh(%x) : tensor<2x3xf32>
  %atanh = onnx.Atanh(%x) : tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @activations(
func.func @activations(%x: tensor<2x3xf32>, %slope: tensor<3xf32>) {
  // CHECK-NEXT: %sigmoid = onnx.Sigmoid(%x) : tensor<2x3xf32>
  %sigmoid = onnx.Sigmoid(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %hard_swish = onnx.HardSwish(%x) : tensor<2x3xf32>
  %hard_swish = onnx.HardSwish(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %softplus = onnx.Softplus(%x) : tensor<2x3xf32>
  %softplus = onnx.Softplus(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %softsign = onnx.Softsign(%x) : tensor<2x3xf32>
  %softsign = onnx.Softsign(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %mish = onnx.Mish(%x) : tensor<2x3xf32>
  %mish = onnx.Mish(%x) : tensor<2x3xf32>
  // CHECK-NEXT: %swish = onnx.Swish(%x) {alpha = 0.5} : tensor<2x3xf32>
  %swish = onnx.Swish(%x) {alpha = 0.5} : tensor<2x3xf32>
  // CHECK-NEXT: %leaky_relu = onnx.LeakyRelu(%x) {alpha = 0.5} : tensor<2x3xf32>
  %leaky_relu = onnx.LeakyRelu(%x) {alpha = 0.5} : tensor<2x3xf32>
  // CHECK-NEXT: %thresholded_relu = onnx.ThresholdedRelu(%x) {alpha = 0.5} : tensor<2x3xf32>
  %thresholded_relu = onnx.ThresholdedRelu(%x) {alpha = 0.5} : tensor<2x3xf32>
  // CHECK-NEXT: %elu = onnx.Elu(%x) {alpha = 0.5} : tensor<2x3xf32>
  %elu = onnx.Elu(%x) {alpha = 0.5} : tensor<2x3xf32>
  // CHECK-NEXT: %celu = onnx.Celu(%x) {alpha = 0.5} : tensor<2x3xf32>
  %celu = onnx.Celu(%x) {alpha = 0.5} : tensor<2x3xf32>
  // CHECK-NEXT: %hard_sigmoid = onnx.HardSigmoid(%x) {alpha = 0.25, beta = 0.75} : tensor<2x3xf32>
  %hard_sigmoid = onnx.HardSigmoid(%x) {alpha = 0.25, beta = 0.75} : tensor<2x3xf32>
  // CHECK-NEXT: %gelu = onnx.Gelu(%x) {approximate = "tanh"} : tensor<2x3xf32>
  %gelu = onnx.Gelu(%x) {approximate = "tanh"} : tensor<2x3xf32>
  // CHECK-NEXT: %prelu = onnx.PRelu(%x, %slope) : tensor<2x3xf32>
  %prelu = onnx.PRelu(%x, %slope) : tensor<2x3xf32>
  // CHECK-NEXT: %selu = onnx.Selu(%x) {alpha = 1.5, gamma = 2.0} : tensor<2x3xf32>
  %selu = onnx.Selu(%x) {alpha = 1.5, gamma = 2.0} : tensor<2x3xf32>
  // CHECK-NEXT: %shrink = onnx.Shrink(%x) {bias = 0.25, lambd = 1.5} : tensor<2x3xf32>
  %shrink = onnx.Shrink(%x) {bias = 0.25, lambd = 1.5} : tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @arithmetic(
func.func @arithmetic(%a: tensor<2x3xf32>, %b: tensor<3xf32>) {
  // CHECK-NEXT: %sub = onnx.Sub(%a, %b) : tensor<2x3xf32>
  %sub = onnx.Sub(%a, %b) : tensor<2x3xf32>
  // CHECK-NEXT: %div = onnx.Div(%a, %b) : tensor<2x3xf32>
  %div = onnx.Div(%a, %b) : tensor<2x3xf32>
  // CHECK-NEXT: %pow = onnx.Pow(%a, %b) : tensor<2x3xf32>
  %pow = onnx.Pow(%a, %b) : tensor<2x3xf32>
  // CHECK-NEXT: %mod = onnx.Mod(%a, %b) {fmod = true} : tensor<2x3xf32>
  %mod = onnx.Mod(%a, %b) {fmod = true} : tensor<2x3xf32>
  // CHECK-NEXT: %sum = onnx.Sum(%a, %b, %a) : tensor<2x3xf32>
  %sum = onnx.Sum(%a, %b, %a) : tensor<2x3xf32>
  // CHECK-NEXT: %mean = onnx.Mean(%a, %b, %a) : tensor<2x3xf32>
  %mean = onnx.Mean(%a, %b, %a) : tensor<2x3xf32>
  // CHECK-NEXT: %min = onnx.Min(%a, %b, %a) : tensor<2x3xf32>
  %min = onnx.Min(%a, %b, %a) : tensor<2x3xf32>
  // CHECK-NEXT: %max = onnx.Max(%a, %b, %a) : tensor<2x3xf32>
  %max = onnx.Max(%a, %b, %a) : tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @logic(
func.func @logic(
    %a: tensor<2x3xf32>,
    %b: tensor<3xf32>,
    %flags: tensor<2x3xi1>,
    %bits: tensor<2x3xui8>) {
  // CHECK-NEXT: %equal = onnx.Equal(%a, %b) : tensor<2x3xi1>
  %equal = onnx.Equal(%a, %b) : tensor<2x3xi1>
  // CHECK-NEXT: %less = onnx.Less(%a, %b) : tensor<2x3xi1>
  %less = onnx.Less(%a, %b) : tensor<2x3xi1>
  // CHECK-NEXT: %less_or_equal = onnx.LessOrEqual(%a, %b) : tensor<2x3xi1>
  %less_or_equal = onnx.LessOrEqual(%a, %b) : tensor<2x3xi1>
  // CHECK-NEXT: %greater = onnx.Greater(%a, %b) : tensor<2x3xi1>
  %greater = onnx.Greater(%a, %b) : tensor<2x3xi1>
  // CHECK-NEXT: %greater_or_equal = onnx.GreaterOrEqual(%a, %b) : tensor<2x3xi1>
  %greater_or_equal = onnx.GreaterOrEqual(%a, %b) : tensor<2x3xi1>
  // CHECK-NEXT: %is_nan = onnx.IsNaN(%a) : tensor<2x3xi1>
  %is_nan = onnx.IsNaN(%a) : tensor<2x3xi1>
  // CHECK-NEXT: %is_inf = onnx.IsInf(%a) {detect_negative = false} : tensor<2x3xi1>
  %is_inf = onnx.IsInf(%a) {detect_negative = false} : tensor<2x3xi1>
  // CHECK-NEXT: %not = onnx.Not(%flags) : tensor<2x3xi1>
  %not = onnx.Not(%flags) : tensor<2x3xi1>
  // CHECK-NEXT: %and = onnx.And(%flags, %flags) : tensor<2x3xi1>
  %and = onnx.And(%flags, %flags) : tensor<2x3xi1>
  // CHECK-NEXT: %or = onnx.Or(%flags, %flags) : tensor<2x3xi1>
  %or = onnx.Or(%flags, %flags) : tensor<2x3xi1>
  // CHECK-NEXT: %xor = onnx.Xor(%flags, %flags) : tensor<2x3xi1>
  %xor = onnx.Xor(%flags, %flags) : tensor<2x3xi1>
  // CHECK-NEXT: %bitwise_and = onnx.BitwiseAnd(%bits, %bits) : tensor<2x3xui8>
  %bitwise_and = onnx.BitwiseAnd(%bits, %bits) : tensor<2x3xui8>
  // CHECK-NEXT: %bitwise_or = onnx.BitwiseOr(%bits, %bits) : tensor<2x3xui8>
  %bitwise_or = onnx.BitwiseOr(%bits, %bits) : tensor<2x3xui8>
  // CHECK-NEXT: %bitwise_xor = onnx.BitwiseXor(%bits, %bits) : tensor<2x3xui8>
  %bitwise_xor = onnx.BitwiseXor(%bits, %bits) : tensor<2x3xui8>
  // CHECK-NEXT: %bitwise_not = onnx.BitwiseNot(%bits) : tensor<2x3xui8>
  %bitwise_not = onnx.BitwiseNot(%bits) : tensor<2x3xui8>
  // CHECK-NEXT: %bit_shift = onnx.BitShift(%bits, %bits) {direction = "RIGHT"} : tensor<2x3xui8>
  %bit_shift = onnx.BitShift(%bits, %bits) {direction = "RIGHT"} : tensor<2x3xui8>
  // CHECK-NEXT: %bit_cast = onnx.BitCast(%bits) : tensor<2x3xsi8>
  %bit_cast = onnx.BitCast(%bits) : tensor<2x3xsi8>
  // CHECK-NEXT: %where = onnx.Where(%flags, %a, %b) : tensor<2x3xf32>
  %where = onnx.Where(%flags, %a, %b) : tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @rearranging(
func.func @rearranging(%x: tensor<2x3xf32>, %image: tensor<1x4x2x2xf32>) {
  // CHECK-NEXT: %zero = onnx.Constant dense<0> : tensor<1xsi64>
  %zero = onnx.Constant dense<0> : tensor<1xsi64>
  // CHECK-NEXT: %one = onnx.Constant dense<1> : tensor<1xsi64>
  %one = onnx.Constant dense<1> : tensor<1xsi64>
  // CHECK-NEXT: %sizes = onnx.Constant dense<[2, 3]> : tensor<2xsi64>
  %sizes = onnx.Constant dense<[2, 3]> : tensor<2xsi64>
  // CHECK-NEXT: %parts = onnx.Constant dense<[1, 2]> : tensor<2xsi64>
  %parts = onnx.Constant dense<[1, 2]> : tensor<2xsi64>
  // CHECK-NEXT: %squeeze = onnx.Squeeze(%image, %zero) : tensor<4x2x2xf32>
  %squeeze = onnx.Squeeze(%image, %zero) : tensor<4x2x2xf32>
  // CHECK-NEXT: %unsqueeze = onnx.Unsqueeze(%x, %one) : tensor<2x1x3xf32>
  %unsqueeze = onnx.Unsqueeze(%x, %one) : tensor<2x1x3xf32>
  // CHECK-NEXT: %slice = onnx.Slice(%x, %zero, %one, none, %one) : tensor<1x3xf32>
  %slice = onnx.Slice(%x, %zero, %one, none, %one) : tensor<1x3xf32>
  // CHECK-NEXT: %left, %right = onnx.Split(%x, %parts) {axis = 1} : tensor<2x1xf32>, tensor<2x2xf32>
  %left, %right = onnx.Split(%x, %parts) {axis = 1} : tensor<2x1xf32>, tensor<2x2xf32>
  // CHECK-NEXT: %expand = onnx.Expand(%x, %sizes) : tensor<2x3xf32>
  %expand = onnx.Expand(%x, %sizes) : tensor<2x3xf32>
  // CHECK-NEXT: %tile = onnx.Tile(%x, %sizes) : tensor<4x9xf32>
  %tile = onnx.Tile(%x, %sizes) : tensor<4x9xf32>
  // CHECK-NEXT: %depth_to_space = onnx.DepthToSpace(%image) {blocksize = 2, mode = "CRD"} : tensor<1x1x4x4xf32>
  %depth_to_space = onnx.DepthToSpace(%image) {blocksize = 2, mode = "CRD"} : tensor<1x1x4x4xf32>
  // CHECK-NEXT: %space_to_depth = onnx.SpaceToDepth(%image) {blocksize = 2} : tensor<1x16x1x1xf32>
  %space_to_depth = onnx.SpaceToDepth(%image) {blocksize = 2} : tensor<1x16x1x1xf32>
  // CHECK-NEXT: %trilu = onnx.Trilu(%x) {upper = false} : tensor<2x3xf32>
  %trilu = onnx.Trilu(%x) {upper = false} : tensor<2x3xf32>
  // CHECK-NEXT: %resize = onnx.Resize(%x, none, none, %parts) {mode = "linear", antialias = true} : tensor<1x2xf32>
  %resize = onnx.Resize(%x, none, none, %parts) {mode = "linear", antialias = true} : tensor<1x2xf32>
  func.return
}

// CHECK-LABEL: @indexing(
func.func @indexing(%x: tensor<2x3xf32>, %i: tensor<2x1xsi64>, %column: tensor<2x1xf32>) {
  // CHECK-NEXT: %gather = onnx.Gather(%x, %i) {axis = 1} : tensor<2x2x1xf32>
  %gather = onnx.Gather(%x, %i) {axis = 1} : tensor<2x2x1xf32>
  // CHECK-NEXT: %gather_elements = onnx.GatherElements(%x, %i) {axis = 1} : tensor<2x1xf32>
  %gather_elements = onnx.GatherElements(%x, %i) {axis = 1} : tensor<2x1xf32>
  // CHECK-NEXT: %gather_nd = onnx.GatherND(%x, %i) {batch_dims = 1} : tensor<2xf32>
  %gather_nd = onnx.GatherND(%x, %i) {batch_dims = 1} : tensor<2xf32>
  // CHECK-NEXT: %scatter_elements = onnx.ScatterElements(%x, %i, %column) {reduction = "add", axis = 1} : tensor<2x3xf32>
  %scatter_elements = onnx.ScatterElements(%x, %i, %column) {reduction = "add", axis = 1} : tensor<2x3xf32>
  // CHECK-NEXT: %scatter_nd = onnx.ScatterND(%x, %i, %x) {reduction = "max"} : tensor<2x3xf32>
  %scatter_nd = onnx.ScatterND(%x, %i, %x) {reduction = "max"} : tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @shapes(
func.func @shapes(
    %x: tensor<?x3xf32>,
    %n: tensor<si64>,
    %i: tensor<4xsi64>,
    %values: tensor<2xf32>) {
  // CHECK-NEXT: %shape = onnx.Shape(%x) {start = -1} : tensor<1xsi64>
  %shape = onnx.Shape(%x) {start = -1} : tensor<1xsi64>
  // CHECK-NEXT: %size = onnx.Size(%x) : tensor<si64>
  %size = onnx.Size(%x) : tensor<si64>
  // CHECK-NEXT: %non_zero = onnx.NonZero(%x) : tensor<2x?xsi64>
  %non_zero = onnx.NonZero(%x) : tensor<2x?xsi64>
  // CHECK-NEXT: %constant_of_shape = onnx.ConstantOfShape(%i) {value = 1.5 : f32} : tensor<?x?x?x?xf32>
  %constant_of_shape = onnx.ConstantOfShape(%i) {value = 1.5 : f32} : tensor<?x?x?x?xf32>
  // CHECK-NEXT: %range = onnx.Range(%n, %n, %n) : tensor<?xsi64>
  %range = onnx.Range(%n, %n, %n) : tensor<?xsi64>
  // CHECK-NEXT: %one_hot = onnx.OneHot(%i, %n, %values) {axis = 0} : tensor<?x4xf32>
  %one_hot = onnx.OneHot(%i, %n, %values) {axis = 0} : tensor<?x4xf32>
  func.return
}

// CHECK-LABEL: @normalization(
func.func @normalization(%x: tensor<1x4x2xf32>, %row: tensor<2xf32>, %c: tensor<4xf32>) {
  // CHECK-NEXT: %softmax = onnx.Softmax(%x) {axis = 1} : tensor<1x4x2xf32>
  %softmax = onnx.Softmax(%x) {axis = 1} : tensor<1x4x2xf32>
  // CHECK-NEXT: %log_softmax = onnx.LogSoftmax(%x) {axis = 1} : tensor<1x4x2xf32>
  %log_softmax = onnx.LogSoftmax(%x) {axis = 1} : tensor<1x4x2xf32>
  // CHECK-NEXT: %hardmax = onnx.Hardmax(%x) {axis = 1} : tensor<1x4x2xf32>
  %hardmax = onnx.Hardmax(%x) {axis = 1} : tensor<1x4x2xf32>
  // CHECK-NEXT: %lp_normalization = onnx.LpNormalization(%x) {axis = 1, p = 1} : tensor<1x4x2xf32>
  %lp_normalization = onnx.LpNormalization(%x) {axis = 1, p = 1} : tensor<1x4x2xf32>
  // CHECK-NEXT: %layer_normalization = onnx.LayerNormalization(%x, %row, %row) {epsilon = 0.5} : tensor<1x4x2xf32>
  %layer_normalization = onnx.LayerNormalization(%x, %row, %row) {epsilon = 0.5} : tensor<1x4x2xf32>
  // CHECK-NEXT: %rmsnormalization = onnx.RMSNormalization(%x, %row) {axis = 2} : tensor<1x4x2xf32>
  %rmsnormalization = onnx.RMSNormalization(%x, %row) {axis = 2} : tensor<1x4x2xf32>
  // CHECK-NEXT: %batch_normalization = onnx.BatchNormalization(%x, %c, %c, %c, %c) {epsilon = 0.5} : tensor<1x4x2xf32>
  %batch_normalization = onnx.BatchNormalization(%x, %c, %c, %c, %c) {epsilon = 0.5} : tensor<1x4x2xf32>
  // CHECK-NEXT: %instance_normalization = onnx.InstanceNormalization(%x, %c, %c) : tensor<1x4x2xf32>
  %instance_normalization = onnx.InstanceNormalization(%x, %c, %c) : tensor<1x4x2xf32>
  // CHECK-NEXT: %group_normalization = onnx.GroupNormalization(%x, %c, %c) {num_groups = 2} : tensor<1x4x2xf32>
  %group_normalization = onnx.GroupNormalization(%x, %c, %c) {num_groups = 2} : tensor<1x4x2xf32>
  // CHECK-NEXT: %lrn = onnx.LRN(%x) {bias = 2.0, size = 3} : tensor<1x4x2xf32>
  %lrn = onnx.LRN(%x) {bias = 2.0, size = 3} : tensor<1x4x2xf32>
  func.return
}

// CHECK-LABEL: @reductions(
func.func @reductions(%x: tensor<2x3xf32>) {
  // CHECK-NEXT: %one = onnx.Constant dense<1> : tensor<1xsi64>
  %one = onnx.Constant dense<1> : tensor<1xsi64>
  // CHECK-NEXT: %axis = onnx.Constant dense<1> : tensor<si64>
  %axis = onnx.Constant dense<1> : tensor<si64>
  // CHECK-NEXT: %reduce_sum = onnx.ReduceSum(%x, %one) {keepdims = false} : tensor<2xf32>
  %reduce_sum = onnx.ReduceSum(%x, %one) {keepdims = false} : tensor<2xf32>
  // CHECK-NEXT: %reduce_mean = onnx.ReduceMean(%x, %one) {keepdims = false} : tensor<2xf32>
  %reduce_mean = onnx.ReduceMean(%x, %one) {keepdims = false} : tensor<2xf32>
  // CHECK-NEXT: %reduce_max = onnx.ReduceMax(%x, %one) {keepdims = false} : tensor<2xf32>
  %reduce_max = onnx.ReduceMax(%x, %one) {keepdims = false} : tensor<2xf32>
  // CHECK-NEXT: %reduce_min = onnx.ReduceMin(%x, %one) {keepdims = false} : tensor<2xf32>
  %reduce_min = onnx.ReduceMin(%x, %one) {keepdims = false} : tensor<2xf32>
  // CHECK-NEXT: %reduce_prod = onnx.ReduceProd(%x, %one) {keepdims = false} : tensor<2xf32>
  %reduce_prod = onnx.ReduceProd(%x, %one) {keepdims = false} : tensor<2xf32>
  // CHECK-NEXT: %reduce_sum_square = onnx.ReduceSumSquare(%x) : tensor<1x1xf32>
  %reduce_sum_square = onnx.ReduceSumSquare(%x) : tensor<1x1xf32>
  // CHECK-NEXT: %reduce_l1 = onnx.ReduceL1(%x) : tensor<1x1xf32>
  %reduce_l1 = onnx.ReduceL1(%x) : tensor<1x1xf32>
  // CHECK-NEXT: %reduce_l2 = onnx.ReduceL2(%x) : tensor<1x1xf32>
  %reduce_l2 = onnx.ReduceL2(%x) : tensor<1x1xf32>
  // CHECK-NEXT: %reduce_log_sum = onnx.ReduceLogSum(%x) : tensor<1x1xf32>
  %reduce_log_sum = onnx.ReduceLogSum(%x) : tensor<1x1xf32>
  // CHECK-NEXT: %reduce_log_sum_exp = onnx.ReduceLogSumExp(%x) : tensor<1x1xf32>
  %reduce_log_sum_exp = onnx.ReduceLogSumExp(%x) : tensor<1x1xf32>
  // CHECK-NEXT: %arg_max = onnx.ArgMax(%x) {axis = 1, select_last_index = true} : tensor<2x1xsi64>
  %arg_max = onnx.ArgMax(%x) {axis = 1, select_last_index = true} : tensor<2x1xsi64>
  // CHECK-NEXT: %arg_min = onnx.ArgMin(%x) {keepdims = false} : tensor<3xsi64>
  %arg_min = onnx.ArgMin(%x) {keepdims = false} : tensor<3xsi64>
  // CHECK-NEXT: %least, %places = onnx.TopK(%x, %one) {largest = false} : tensor<2x1xf32>, tensor<2x1xsi64>
  %least, %places = onnx.TopK(%x, %one) {largest = false} : tensor<2x1xf32>, tensor<2x1xsi64>
  // CHECK-NEXT: %cum_sum = onnx.CumSum(%x, %axis) {exclusive = true} : tensor<2x3xf32>
  %cum_sum = onnx.CumSum(%x, %axis) {exclusive = true} : tensor<2x3xf32>
  // CHECK-NEXT: %cum_prod = onnx.CumProd(%x, %axis) {reverse = true} : tensor<2x3xf32>
  %cum_prod = onnx.CumProd(%x, %axis) {reverse = true} : tensor<2x3xf32>
  // CHECK-NEXT: %einsum = onnx.Einsum(%x, %x) {equation = "ik,jk->ij"} : tensor<2x2xf32>
  %einsum = onnx.Einsum(%x, %x) {equation = "ik,jk->ij"} : tensor<2x2xf32>
  func.return
}

// CHECK-LABEL: @more_quantized(
func.func @more_quantized(
    %x: tensor<1x2x2xui8>,
    %s: tensor<f32>,
    %z: tensor<ui8>,
    %real: tensor<2x2xf32>,
    %flags: tensor<2xi1>,
    %wide: tensor<2x2xsi16>,
    %w: tensor<2x2xsi8>) {
  // CHECK-NEXT: %codes, %scale, %zero_point = onnx.DynamicQuantizeLinear(%real) : tensor<2x2xui8>, tensor<f32>, tensor<ui8>
  %codes, %scale, %zero_point = onnx.DynamicQuantizeLinear(%real) : tensor<2x2xui8>, tensor<f32>, tensor<ui8>
  // CHECK-NEXT: %qlinear_mul = onnx.QLinearMul(%x, %s, %z, %x, %s, none, %s, %z) : tensor<1x2x2xui8>
  %qlinear_mul = onnx.QLinearMul(%x, %s, %z, %x, %s, none, %s, %z) : tensor<1x2x2xui8>
  // CHECK-NEXT: %qlinear_sigmoid = onnx.QLinearSigmoid(%x, %s, %z, %s, %z) : tensor<1x2x2xui8>
  %qlinear_sigmoid = onnx.QLinearSigmoid(%x, %s, %z, %s, %z) : tensor<1x2x2xui8>
  // CHECK-NEXT: %qlinear_leaky_relu = onnx.QLinearLeakyRelu(%x, %s, %z, %s, %z) {alpha = 0.5} : tensor<1x2x2xui8>
  %qlinear_leaky_relu = onnx.QLinearLeakyRelu(%x, %s, %z, %s, %z) {alpha = 0.5} : tensor<1x2x2xui8>
  // CHECK-NEXT: %qlinear_softmax = onnx.QLinearSoftmax(%x, %s, %z, %s, %z) {axis = 1, opset = 13} : tensor<1x2x2xui8>
  %qlinear_softmax = onnx.QLinearSoftmax(%x, %s, %z, %s, %z) {axis = 1, opset = 13} : tensor<1x2x2xui8>
  // CHECK-NEXT: %qlinear_average_pool = onnx.QLinearAveragePool(%x, %s, %z, %s, %z) {kernel_shape = [2]} : tensor<1x2x1xui8>
  %qlinear_average_pool = onnx.QLinearAveragePool(%x, %s, %z, %s, %z) {kernel_shape = [2]} : tensor<1x2x1xui8>
  // CHECK-NEXT: %qlinear_concat = onnx.QLinearConcat(%s, %z, %x, %s, %z, %x, %s, %z) {axis = 1} : tensor<1x4x2xui8>
  %qlinear_concat = onnx.QLinearConcat(%s, %z, %x, %s, %z, %x, %s, %z) {axis = 1} : tensor<1x4x2xui8>
  // CHECK-NEXT: %qlinear_where = onnx.QLinearWhere(%flags, %x, %s, %z, %x, %s, %z, %s, %z) : tensor<1x2x2xui8>
  %qlinear_where = onnx.QLinearWhere(%flags, %x, %s, %z, %x, %s, %z, %s, %z) : tensor<1x2x2xui8>
  // CHECK-NEXT: %mat_mul_integer16 = onnx.MatMulInteger16(%wide, %wide) : tensor<2x2xsi32>
  %mat_mul_integer16 = onnx.MatMulInteger16(%wide, %wide) : tensor<2x2xsi32>
  // CHECK-NEXT: %mat_mul_integer_to_float = onnx.MatMulIntegerToFloat(%x, %w, %s, %s, %z) : tensor<1x2x2xf32>
  %mat_mul_integer_to_float = onnx.MatMulIntegerToFloat(%x, %w, %s, %s, %z) : tensor<1x2x2xf32>
  // CHECK-NEXT: %dynamic_quantize_mat_mul = onnx.DynamicQuantizeMatMul(%real, %w, %s) : tensor<2x2xf32>
  %dynamic_quantize_mat_mul = onnx.DynamicQuantizeMatMul(%real, %w, %s) : tensor<2x2xf32>
  func.return
}

// CHECK-LABEL: @weight_only(
func.func @weight_only(
    %x: tensor<1x32xf32>,
    %blocks: tensor<2x1x16xui8>,
    %nibbles: tensor<32xui8>,
    %packed: tensor<40xui8>,
    %scales: tensor<2xf32>,
    %table: tensor<2x16xui8>,
    %row_scales: tensor<2x1xf32>,
    %i: tensor<3xsi64>) {
  // CHECK-NEXT: %sizes = onnx.Constant dense<[32, 2]> : tensor<2xsi64>
  %sizes = onnx.Constant dense<[32, 2]> : tensor<2xsi64>
  // CHECK-NEXT: %mat_mul_nbits = onnx.MatMulNBits(%x, %blocks, %scales) {K = 32, N = 2, bits = 4, block_size = 32} : tensor<1x2xf32>
  %mat_mul_nbits = onnx.MatMulNBits(%x, %blocks, %scales) {K = 32, N = 2, bits = 4, block_size = 32} : tensor<1x2xf32>
  // CHECK-NEXT: %mat_mul_bnb4 = onnx.MatMulBnb4(%x, %nibbles, %scales) {K = 32, N = 2, block_size = 32, quant_type = 1} : tensor<1x2xf32>
  %mat_mul_bnb4 = onnx.MatMulBnb4(%x, %nibbles, %scales) {K = 32, N = 2, block_size = 32, quant_type = 1} : tensor<1x2xf32>
  // CHECK-NEXT: %mat_mul_fp_q4 = onnx.MatMulFpQ4(%x, %packed, %sizes) {blk_quant_type = 0} : tensor<1x2xf32>
  %mat_mul_fp_q4 = onnx.MatMulFpQ4(%x, %packed, %sizes) {blk_quant_type = 0} : tensor<1x2xf32>
  // CHECK-NEXT: %gather_block_quantized = onnx.GatherBlockQuantized(%table, %i, %row_scales) {block_size = 16, bits = 8} : tensor<3x16xf32>
  %gather_block_quantized = onnx.GatherBlockQuantized(%table, %i, %row_scales) {block_size = 16, bits = 8} : tensor<3x16xf32>
  func.return
}

// CHECK-LABEL: @containers(
func.func @containers(%x: tensor<2xf32>, %m: tensor<3x2xf32>, %i: tensor<si64>) {
  // CHECK-NEXT: %sequence_empty = onnx.SequenceEmpty() : !onnx.sequence<tensor<2xf32>>
  %sequence_empty = onnx.SequenceEmpty() : !onnx.sequence<tensor<2xf32>>
  // CHECK-NEXT: %list = onnx.SequenceConstruct(%x, %x) : !onnx.sequence<tensor<2xf32>>
  %list = onnx.SequenceConstruct(%x, %x) : !onnx.sequence<tensor<2xf32>>
  // CHECK-NEXT: %sequence_insert = onnx.SequenceInsert(%list, %x, %i) : !onnx.sequence<tensor<2xf32>>
  %sequence_insert = onnx.SequenceInsert(%list, %x, %i) : !onnx.sequence<tensor<2xf32>>
  // CHECK-NEXT: %sequence_erase = onnx.SequenceErase(%list) : !onnx.sequence<tensor<2xf32>>
  %sequence_erase = onnx.SequenceErase(%list) : !onnx.sequence<tensor<2xf32>>
  // CHECK-NEXT: %sequence_at = onnx.SequenceAt(%list, %i) : tensor<2xf32>
  %sequence_at = onnx.SequenceAt(%list, %i) : tensor<2xf32>
  // CHECK-NEXT: %sequence_length = onnx.SequenceLength(%list) : tensor<si64>
  %sequence_length = onnx.SequenceLength(%list) : tensor<si64>
  // CHECK-NEXT: %split_to_sequence = onnx.SplitToSequence(%m) {keepdims = false} : !onnx.sequence<tensor<2xf32>>
  %split_to_sequence = onnx.SplitToSequence(%m) {keepdims = false} : !onnx.sequence<tensor<2xf32>>
  // CHECK-NEXT: %concat_from_sequence = onnx.ConcatFromSequence(%list) {axis = 0, new_axis = true} : tensor<?x2xf32>
  %concat_from_sequence = onnx.ConcatFromSequence(%list) {axis = 0, new_axis = true} : tensor<?x2xf32>
  // CHECK-NEXT: %maybe = onnx.Optional(%x) : !onnx.optional<tensor<2xf32>>
  %maybe = onnx.Optional(%x) : !onnx.optional<tensor<2xf32>>
  // CHECK-NEXT: %optional_has_element = onnx.OptionalHasElement(%maybe) : tensor<i1>
  %optional_has_element = onnx.OptionalHasElement(%maybe) : tensor<i1>
  // CHECK-NEXT: %optional_get_element = onnx.OptionalGetElement(%maybe) : tensor<2xf32>
  %optional_get_element = onnx.OptionalGetElement(%maybe) : tensor<2xf32>
  func.return
}

// CHECK-LABEL: @borrowed(
func.func @borrowed(%x: tensor<2xf32>) {
  // CHECK-NEXT: %borrowed = onnx.Borrowed(%x) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  %borrowed = onnx.Borrowed(%x) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  func.return
}

// CHECK-LABEL: @control(
func.func @control(%flag: tensor<i1>, %n: tensor<si64>, %x: tensor<2xf32>, %rows: tensor<3x2xf32>) {
  // CHECK-NEXT: %chosen = onnx.If(%flag, %x) ({
  // CHECK-NEXT: ^bb{{[0-9]+}}(%kept: tensor<2xf32>):
  // CHECK-NEXT:   onnx.Yield %kept : tensor<2xf32>
  // CHECK-NEXT: }, {
  // CHECK-NEXT: ^bb{{[0-9]+}}(%turned: tensor<2xf32>):
  // CHECK-NEXT:   %minus = onnx.Neg(%turned) : tensor<2xf32>
  // CHECK-NEXT:   onnx.Yield %minus : tensor<2xf32>
  // CHECK-NEXT: }) : tensor<2xf32>
  // CHECK-NEXT: %last = onnx.Loop(%n, %flag, %x) ({
  // CHECK-NEXT: ^bb{{[0-9]+}}(%i: tensor<si64>, %go: tensor<i1>, %v: tensor<2xf32>):
  // CHECK-NEXT:   onnx.Yield %go, %v : tensor<i1>, tensor<2xf32>
  // CHECK-NEXT: }) {carried = 1} : tensor<2xf32>
  // CHECK-NEXT: %state, %stacked = onnx.Scan(%x, %rows) ({
  // CHECK-NEXT: ^bb{{[0-9]+}}(%before: tensor<2xf32>, %row: tensor<2xf32>):
  // CHECK-NEXT:   onnx.Yield %row, %before : tensor<2xf32>, tensor<2xf32>
  // CHECK-NEXT: }) {carried = 1, num_scan_inputs = 1} : tensor<2xf32>, tensor<3x2xf32>
  %chosen = onnx.If(%flag, %x) ({
  ^bb0(%kept: tensor<2xf32>):
    onnx.Yield %kept : tensor<2xf32>
  }, {
  ^bb0(%turned: tensor<2xf32>):
    %minus = onnx.Neg(%turned) : tensor<2xf32>
    onnx.Yield %minus : tensor<2xf32>
  }) : tensor<2xf32>
  %last = onnx.Loop(%n, %flag, %x) ({
  ^bb0(%i: tensor<si64>, %go: tensor<i1>, %v: tensor<2xf32>):
    onnx.Yield %go, %v : tensor<i1>, tensor<2xf32>
  }) {carried = 1} : tensor<2xf32>
  %state, %stacked = onnx.Scan(%x, %rows) ({
  ^bb0(%before: tensor<2xf32>, %row: tensor<2xf32>):
    onnx.Yield %row, %before : tensor<2xf32>, tensor<2xf32>
  }) {carried = 1, num_scan_inputs = 1} : tensor<2xf32>, tensor<3x2xf32>
  func.return
}
