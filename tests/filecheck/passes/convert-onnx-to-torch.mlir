// RUN: qopt-opt "%s" -p convert-onnx-to-torch | filecheck "%s"

!image = tensor<1x2x4xsi8>
!matrix = tensor<2x2xsi8>
!real_matrix = tensor<2x2xf32>
!kernel = tensor<2x2x1xsi8>

// The bias has the scales 0.5 * 0.25 and 0.5 * 2.
// CHECK-LABEL: @per_channel_conv(
// CHECK{LITERAL}: onnx.Constant dense<[[40], [-20]]>
// CHECK-NEXT: torch.quantized.conv(%x, %w, %{{.*}}) {strides = [2], y_quant = #torch.quant<scale = 0.5 : f32, zero_point = 3 : si8>
// CHECK-SAME{LITERAL}: w_quant = #torch.quant<scale = dense<[[[0.25]], [[2.0]]]>
// CHECK-SAME{LITERAL}: bias_quant = #torch.quant<scale = dense<[[0.125], [1.0]]> : tensor<2x1xf64>
func.func @per_channel_conv(%x: !image, %w: !kernel) -> tensor<1x2x2xsi8> {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %each = onnx.Constant dense<[0.25, 2.0]> : tensor<2xf32>
  %bias = onnx.Constant dense<[40, -20]> : tensor<2xsi32>
  %y = onnx.QLinearConv(%x, %s, %z, %w, %each, %z, %s, %z, %bias)
      {strides = [2]} : tensor<1x2x2xsi8>
  func.return %y : tensor<1x2x2xsi8>
}

// CHECK-LABEL: @edges(
// CHECK-NEXT: torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 3 : si8>} : tensor<2x2xsi8> loc("in")
// CHECK-NEXT{LITERAL}: {quant = #torch.quant<scale = dense<[[0.25], [2.0]]> : tensor<2x1xf32>, zero_point = 0 : si8>}
func.func @edges(%x: !real_matrix) -> !real_matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %each = onnx.Constant dense<[0.25, 2.0]> : tensor<2xf32>
  %codes = onnx.QuantizeLinear(%x, %s, %z) : !matrix loc("in")
  %y = onnx.DequantizeLinear(%codes, %each) {axis = 0} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @one_element_is_per_tensor(
// CHECK: w_quant = #torch.quant<scale = 0.25 : f32, zero_point = 3 : si8>
func.func @one_element_is_per_tensor(%x: !image, %w: tensor<1x2x1xsi8>) -> tensor<1x1x4xsi8> {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %one = onnx.Constant dense<[0.25]> : tensor<1xf32>
  %y = onnx.QLinearConv(%x, %s, %z, %w, %one, %z, %s, %z) : tensor<1x1x4xsi8>
  func.return %y : tensor<1x1x4xsi8>
}

// CHECK-LABEL: @matmul_by_row_and_column(
// CHECK: torch.quantized.matmul(%a, %b)
// CHECK-SAME{LITERAL}: x_quant = #torch.quant<scale = dense<[[0.25], [2.0]]>
// CHECK-SAME: w_quant = #torch.quant<scale = dense<[0.25, 2.0]>
func.func @matmul_by_row_and_column(%a: !matrix, %b: !matrix) -> !matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %each = onnx.Constant dense<[0.25, 2.0]> : tensor<2xf32>
  %y = onnx.QLinearMatMul(%a, %each, %z, %b, %each, %z, %s, %z) : !matrix
  func.return %y : !matrix
}

// The bias has the scale 3 * 0.5 * 0.5.
// CHECK-LABEL: @gemm_with_float_result(
// CHECK-NEXT: %[[B:.*]] = onnx.Transpose(%b)
// CHECK-NEXT: torch.quantized.matmul(%a, %[[B]], %c) {x_quant
// CHECK-SAME: bias_quant = #torch.quant<scale = 0.75, zero_point = 0 : si32>, stays_signed = true, alpha = 3.0}
func.func @gemm_with_float_result(%a: !matrix, %b: !matrix, %c: tensor<2xsi32>) -> !real_matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %y = onnx.QGemm(%a, %s, %z, %b, %s, %z, %c) {alpha = 3.0, transB = true} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @add(
// CHECK-NEXT: torch.quantized.add(%a, %b)
// CHECK-SAME: a_quant = #torch.quant<scale = 0.5 : f32, zero_point = 3 : si8>
// CHECK-SAME: b_quant = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
func.func @add(%a: !matrix, %b: !matrix) -> !matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %y = onnx.QLinearAdd(%a, %s, %z, %b, %s, none, %s, %z) : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @pool(
// CHECK-NEXT: torch.quantized.average_pool(%x)
func.func @pool(%x: !image) -> tensor<1x2x1xsi8> {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %y = onnx.QLinearGlobalAveragePool(%x, %s, %z, %s, %z) : tensor<1x2x1xsi8>
  func.return %y : tensor<1x2x1xsi8>
}

// CHECK-LABEL: @pool_with_channels_last(
// CHECK-NEXT: onnx.Transpose(%x) {perm = [0, 2, 1]}
// CHECK-NEXT: torch.quantized.average_pool({{.*}} : tensor<1x4x1xsi8>
// CHECK-NEXT: onnx.Transpose({{.*}} : tensor<1x1x4xsi8>
func.func @pool_with_channels_last(%x: !image) -> tensor<1x1x4xsi8> {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %z = onnx.Constant dense<3> : tensor<si8>
  %y = onnx.QLinearGlobalAveragePool(%x, %s, %z, %s, %z) {channels_last = true} : tensor<1x1x4xsi8>
  func.return %y : tensor<1x1x4xsi8>
}

// CHECK-LABEL: @run_time_scale(
// CHECK: onnx.DequantizeLinear({{.*}}qopt.float = "a scale is known only at run time"
func.func @run_time_scale(%x: !matrix, %s: tensor<f32>) -> !real_matrix {
  %y = onnx.DequantizeLinear(%x, %s) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @run_time_zero_point(
// CHECK: onnx.DequantizeLinear({{.*}}qopt.float = "a zero point is known only at run time"
func.func @run_time_zero_point(%x: !matrix, %z: tensor<si8>) -> !real_matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %y = onnx.DequantizeLinear(%x, %s, %z) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @no_scales(
// CHECK-NEXT: onnx.MatMulInteger(%x, %x) :
func.func @no_scales(%x: !matrix) -> tensor<2x2xsi32> {
  %y = onnx.MatMulInteger(%x, %x) : tensor<2x2xsi32>
  func.return %y : tensor<2x2xsi32>
}

// CHECK-LABEL: @blocked_scales(
// CHECK: onnx.DequantizeLinear({{.*}}qopt.float = "its scales are blocked, so they vary within a sum"
func.func @blocked_scales(%x: tensor<2x4xsi8>) -> tensor<2x4xf32> {
  %s = onnx.Constant dense<[[1.0, 2.0], [3.0, 4.0]]> : !real_matrix
  %y = onnx.DequantizeLinear(%x, %s) {block_size = 2} : tensor<2x4xf32>
  func.return %y : tensor<2x4xf32>
}

// CHECK-LABEL: @float_codes(
// CHECK: onnx.DequantizeLinear({{.*}}qopt.float = "its codes are float8_e4m3fn, not integers"
func.func @float_codes(%x: tensor<2x2xf8E4M3FN>) -> !real_matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %y = onnx.DequantizeLinear(%x, %s) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @counted_overhang_with_automatic_padding(
// CHECK: onnx.QLinearAveragePool({{.*}}qopt.float = "it counts a window's overhang, and has automatic padding or dilations"
func.func @counted_overhang_with_automatic_padding(%x: !image) -> tensor<1x2x2xsi8> {
  %s = onnx.Constant dense<1.0> : tensor<f32>
  %y = onnx.QLinearAveragePool(%x, %s, none, %s)
      {kernel_shape = [2], strides = [2], auto_pad = "VALID", ceil_mode = true, count_include_pad = true}
      : tensor<1x2x2xsi8>
  func.return %y : tensor<1x2x2xsi8>
}

// CHECK-LABEL: @only_a_linear_resize_of_codes_is_wrapped(
// CHECK-NOT: torch.
// CHECK: func.return
func.func @only_a_linear_resize_of_codes_is_wrapped(%x: !matrix, %real: !real_matrix)
    -> (tensor<2x4xsi8>, tensor<2x4xf32>) {
  %factors = onnx.Constant dense<[1.0, 2.0]> : tensor<2xf32>
  %a = onnx.Resize(%x, none, %factors) {mode = "nearest"} : tensor<2x4xsi8>
  %b = onnx.Resize(%real, none, %factors) {mode = "linear"} : tensor<2x4xf32>
  func.return %a, %b : tensor<2x4xsi8>, tensor<2x4xf32>
}
