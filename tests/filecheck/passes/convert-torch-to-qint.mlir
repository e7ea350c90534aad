// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=integer}' | filecheck "%s"

#unit = #torch.quant<scale = 1.0 : f32, zero_point = 0 : si8>
#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#quarter = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>
#shifted = #torch.quant<scale = 0.5 : f32, zero_point = 10 : si8>
#fine = #torch.quant<scale = 0.001 : f32, zero_point = 0 : si8>
#tiny = #torch.quant<scale = 1.0e-6 : f32, zero_point = 0 : si8>
#int16 = #torch.quant<scale = 1.0 : f32, zero_point = 0 : si16>
#int32 = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si32>
!image = tensor<1x2x4xsi8>
!matrix = tensor<2x2xsi8>
!real_matrix = tensor<2x2xf32>
!kernel = tensor<2x2x1xsi8>

// 0.5 * 0.25 / 0.5 is 2^30 / 2^32, and the Relu's bound is the zero point.
// CHECK-LABEL: @conv(
// CHECK-NEXT: %[[ZERO:.*]] = onnx.Constant dense<10> : tensor<si8>
// CHECK-NEXT: qint.conv(%x, %w, %[[ZERO]]) : tensor<1x2x4xsi32> loc("conv")
// CHECK-NEXT: qint.rescale({{.*}}) {zero_point = 10 : si8, min = 10 : si8, shift = 32 : si32, multiplier = 1073741824 : si32}
func.func @conv(%x: !image, %w: !kernel) -> !image {
  %y = torch.quantized.conv(%x, %w)
      {min = 0.0, y_quant = #shifted, x_quant = #shifted, w_quant = #quarter} : !image loc("conv")
  func.return %y : !image
}

// CHECK-LABEL: @edges(
// CHECK-NEXT: qint.quantize(%x) {zero_point = 10 : si8, min = 0 : si8, scale = 0.5 : f32}
// CHECK-NEXT: qint.dequantize({{.*}}) {scale = 0.5 : f32, zero_point = 10 : si8}
func.func @edges(%x: !real_matrix) -> !real_matrix {
  %codes = torch.quantize(%x)
      {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : si8, limits = [0, 127]>} : !matrix
  %y = torch.dequantize(%codes) {quant = #shifted} : !real_matrix
  func.return %y : !real_matrix
}

// 1 / 0.001 is 2097151900 / 2^21.
// CHECK-LABEL: @large_multiplier(
// CHECK-NEXT: qint.rescale(%x) {shift = 21 : si32, multiplier = 2097151900 : si32}
func.func @large_multiplier(%x: !matrix) -> !matrix {
  %y = torch.quantized.requantize(%x) {x_quant = #unit, y_quant = #fine} : !matrix
  func.return %y : !matrix
}

// 1e-6 / 1 is 1125899904 / 2^50.
// CHECK-LABEL: @small_multiplier(
// CHECK-NEXT: qint.rescale(%x) {shift = 50 : si32, multiplier = 1125899904 : si32}
func.func @small_multiplier(%x: !matrix) -> !matrix {
  %y = torch.quantized.requantize(%x) {x_quant = #tiny, y_quant = #unit} : !matrix
  func.return %y : !matrix
}

// 1.3125 is 5 steps of 0.25, and a quarter of a step: 2^28, where a step is 2^30.
// CHECK-LABEL: @bias_off_the_grid(
// CHECK: %[[STEPS:.*]] = onnx.Constant dense<5> : tensor<si32>
// CHECK-NEXT: qint.matmul(%x, %w, none, none, %[[STEPS]])
// CHECK-NEXT: {shift = 32 : si32, multiplier = 1073741824 : si32, offset = 268435456}
func.func @bias_off_the_grid(%x: !matrix) -> !matrix {
  %w = onnx.Constant dense<[[1, 2], [3, 4]]> : !matrix
  %b = onnx.Constant dense<1.3125> : tensor<f32>
  %y = torch.quantized.matmul(%x, %w, %b)
      {x_quant = #half, w_quant = #half, y_quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @bias_beyond_int32_with_a_float_result(
// CHECK: qint.matmul(%x, %w) : tensor<2x2xsi32>
// CHECK-NEXT: qint.dequantize({{.*}}) {scale = 0.25, bias = 4000000000.0, min = 0.0}
func.func @bias_beyond_int32_with_a_float_result(%x: !matrix) -> !real_matrix {
  %w = onnx.Constant dense<[[1, 2], [3, 4]]> : !matrix
  %b = onnx.Constant dense<4.0e9> : tensor<f32>
  %y = torch.quantized.matmul(%x, %w, %b)
      {x_quant = #half, w_quant = #half, min = 0.0} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @run_time_bias_on_the_grid(
// CHECK-NEXT: qint.matmul(%x, %w, none, none, %b) : tensor<2x2xsi64>
func.func @run_time_bias_on_the_grid(%x: !matrix, %w: !matrix, %b: tensor<2xsi32>) -> !matrix {
  %y = torch.quantized.matmul(%x, %w, %b)
      {x_quant = #half, w_quant = #half, bias_quant = #int32, y_quant = #unit} : !matrix
  func.return %y : !matrix
}

// Two products of -32768 * -32768 make 2^31.
// CHECK-LABEL: @wide_accumulator(
// CHECK-NEXT: qint.matmul(%x, %x) : tensor<2x2xsi64>
func.func @wide_accumulator(%x: tensor<2x2xsi16>) -> !real_matrix {
  %y = torch.quantized.matmul(%x, %x) {x_quant = #int16, w_quant = #int16} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @add(
// CHECK-NEXT: qint.add(%a, %b) {shift = {{[0-9]+}} : si32, a_zero_point = 10 : si8, a_multiplier
// CHECK-NEXT: func.return
func.func @add(%a: !matrix, %b: !matrix) -> !matrix {
  %y = torch.quantized.add(%a, %b)
      {a_quant = #shifted, b_quant = #quarter, y_quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @add_with_a_float_result(
// CHECK-NEXT: qint.add(%a, %b) {{.*}} : tensor<2x2xsi64>
// CHECK-NEXT: qint.dequantize
func.func @add_with_a_float_result(%a: !matrix, %b: !matrix) -> !real_matrix {
  %y = torch.quantized.add(%a, %b) {a_quant = #half, b_quant = #quarter} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @pool(
// CHECK-NEXT: qint.average_pool(%x) {kernel_shape = [2], {{.*}}x_zero_point = 10 : si8
// CHECK-NEXT: func.return
func.func @pool(%x: !image) -> tensor<1x2x3xsi8> {
  %y = torch.quantized.average_pool(%x)
      {kernel_shape = [2], x_quant = #shifted, y_quant = #unit} : tensor<1x2x3xsi8>
  func.return %y : tensor<1x2x3xsi8>
}

// CHECK-LABEL: @pool_with_a_float_result(
// CHECK-NEXT: qint.average_pool(%x) {{.*}} : tensor<1x2x1xsi64>
// CHECK-NEXT: qint.dequantize
func.func @pool_with_a_float_result(%x: !image) -> tensor<1x2x1xf32> {
  %y = torch.quantized.average_pool(%x) {x_quant = #half} : tensor<1x2x1xf32>
  func.return %y : tensor<1x2x1xf32>
}

// CHECK-LABEL: @conv_integer(
// CHECK-NEXT: qint.conv(%x, %w, %z) {strides = [2]} : tensor<1x2x2xsi32>
func.func @conv_integer(%x: !image, %w: !kernel, %z: tensor<si8>) -> tensor<1x2x2xsi32> {
  %y = onnx.ConvInteger(%x, %w, %z) {strides = [2]} : tensor<1x2x2xsi32>
  func.return %y : tensor<1x2x2xsi32>
}

// CHECK-LABEL: @matmul_integer_by_row(
// CHECK: %[[ROWS:.*]] = onnx.Reshape(%z, {{.*}} : tensor<2x1xsi8>
// CHECK-NEXT: qint.matmul(%x, %x, %[[ROWS]], %z)
func.func @matmul_integer_by_row(%x: !matrix, %z: tensor<2xsi8>) -> tensor<2x2xsi32> {
  %y = onnx.MatMulInteger(%x, %x, %z, %z) : tensor<2x2xsi32>
  func.return %y : tensor<2x2xsi32>
}

// CHECK-LABEL: @conv_with_run_time_scales(
// CHECK-NEXT: qint.conv(%x, %w, %z, %z)
// CHECK: onnx.Mul({{.*}} : tensor<1x2x4xf64>
// CHECK-NEXT: onnx.QuantizeLinear
func.func @conv_with_run_time_scales(
    %x: !image, %w: !kernel, %s: tensor<f32>, %z: tensor<si8>) -> !image {
  %y = onnx.QLinearConv(%x, %s, %z, %w, %s, %z, %s, %z) : !image
  func.return %y : !image
}

// CHECK-LABEL: @products_with_run_time_scales(
// CHECK-NEXT: qint.matmul(%x, %x, %z, %z)
// CHECK: onnx.QuantizeLinear
// CHECK-NEXT: qint.matmul
// CHECK: onnx.Cast({{.*}} : tensor<2x2xf32>
func.func @products_with_run_time_scales(
    %x: !matrix, %s: tensor<f32>, %z: tensor<si8>) -> !real_matrix {
  %p = onnx.QLinearMatMul(%x, %s, %z, %x, %s, %z, %s, %z) : !matrix
  %y = onnx.QGemm(%p, %s, %z, %x, %s, %z) : !real_matrix
  func.return %y : !real_matrix
}
