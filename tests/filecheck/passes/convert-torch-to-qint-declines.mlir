// RUN: qopt-opt "%s" -p convert-torch-to-qint | filecheck "%s"

#unit = #torch.quant<scale = 1.0 : f32, zero_point = 0 : si8>
#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#quarter = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>
#infinite = #torch.quant<scale = 0x7F800000 : f32, zero_point = 0 : si8>
#tiny = #torch.quant<scale = 1.0e-6 : f32, zero_point = 0 : si8>
#int32 = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si32>
#axis_2_from_end = #torch.quant<scale = dense<[[0.5], [0.25]]> : tensor<2x1xf32>, zero_point = 0 : si8>
!image = tensor<1x2x4xsi8>
!real_image = tensor<1x2x4xf32>
!matrix = tensor<2x2xsi8>
!real_matrix = tensor<2x2xf32>
!kernel = tensor<2x2x1xsi8>

// CHECK-LABEL: @scales_not_broadcast(
// CHECK: torch.quantized.conv({{.*}}qopt.float = "it has no scale for each output channel; run broadcast-group-scales first"
func.func @scales_not_broadcast(%x: !image, %w: tensor<2x1x1xsi8>) -> !real_image {
  %y = torch.quantized.conv(%x, %w)
      {group = 2, x_quant = #axis_2_from_end, w_quant = #half} : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @scale_on_summed_axis(
// CHECK: torch.quantized.conv({{.*}}qopt.float = "a scale or zero point varies along an axis that is summed"
func.func @scale_on_summed_axis(%x: !image, %w: !kernel) -> !real_image {
  %y = torch.quantized.conv(%x, %w) {x_quant = #half, w_quant = #axis_2_from_end} : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @run_time_float_bias(
// CHECK: torch.quantized.matmul({{.*}}qopt.float = "the bias is known only at run time, and is off the accumulator's grid"
func.func @run_time_float_bias(%x: !matrix, %w: !matrix, %b: tensor<2xf32>) -> !real_matrix {
  %y = torch.quantized.matmul(%x, %w, %b) {x_quant = #half, w_quant = #half} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @run_time_narrow_bias(
// CHECK: torch.quantized.matmul({{.*}}qopt.float = "the bias is known only at run time, and is not int32"
func.func @run_time_narrow_bias(%x: !matrix, %w: !matrix, %b: tensor<2xsi8>) -> !real_matrix {
  %y = torch.quantized.matmul(%x, %w, %b)
      {x_quant = #half, w_quant = #half, bias_quant = #quarter} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @infinite_bias(
// CHECK: torch.quantized.matmul({{.*}}qopt.float = "the bias is not finite"
func.func @infinite_bias(%x: !matrix, %w: !matrix) -> !real_matrix {
  %b = onnx.Constant dense<0x7F800000> : tensor<f32>
  %y = torch.quantized.matmul(%x, %w, %b) {x_quant = #half, w_quant = #half} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @infinite_scale(
// CHECK: torch.quantized.add({{.*}}qopt.float = "a scale is not finite"
func.func @infinite_scale(%x: !matrix) -> !real_matrix {
  %y = torch.quantized.add(%x, %x) {a_quant = #infinite, b_quant = #unit} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @infinite_multiplier(
// CHECK: torch.quantized.requantize({{.*}}qopt.float = "the multiplier is not finite"
func.func @infinite_multiplier(%x: !matrix) -> !matrix {
  %y = torch.quantized.requantize(%x) {x_quant = #infinite, y_quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @infinite_clamp(
// CHECK: torch.quantized.requantize({{.*}}qopt.float = "it clamps everything to infinity"
func.func @infinite_clamp(%x: !matrix) -> !real_matrix {
  %y = torch.quantized.requantize(%x) {min = 0x7F800000 : f32, x_quant = #unit} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @wide_result(
// CHECK: torch.quantized.matmul({{.*}}qopt.float = "the result is quantized to int32, which is too wide"
func.func @wide_result(%x: !matrix, %w: !matrix) -> tensor<2x2xsi32> {
  %y = torch.quantized.matmul(%x, %w)
      {x_quant = #half, w_quant = #half, y_quant = #int32} : tensor<2x2xsi32>
  func.return %y : tensor<2x2xsi32>
}

// CHECK-LABEL: @wide_pool(
// CHECK: torch.quantized.average_pool({{.*}}qopt.float = "the input is quantized to int32, which is too wide"
func.func @wide_pool(%x: tensor<1x2x4xsi32>) -> tensor<1x2x1xf32> {
  %y = torch.quantized.average_pool(%x) {x_quant = #int32} : tensor<1x2x1xf32>
  func.return %y : tensor<1x2x1xf32>
}

// CHECK-LABEL: @distant_scales(
// CHECK: torch.quantized.add({{.*}}qopt.float = "the result is float, and the scales differ too much for a 64-bit sum"
func.func @distant_scales(%x: !matrix) -> !real_matrix {
  %y = torch.quantized.add(%x, %x) {a_quant = #torch.quant<scale = 1.0e-9 : f32, zero_point = 0 : si8>, b_quant = #unit} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @vector_with_run_time_scales(
// CHECK: onnx.QLinearMatMul({{.*}}qopt.float = "a factor is a vector, and per-channel scales are known only at run time"
func.func @vector_with_run_time_scales(
    %v: tensor<2xsi8>, %w: !matrix, %each: tensor<2xf32>, %s: tensor<f32>, %z: tensor<si8>) -> tensor<2xsi8> {
  %y = onnx.QLinearMatMul(%v, %s, %z, %w, %each, %z, %s, %z) : tensor<2xsi8>
  func.return %y : tensor<2xsi8>
}
