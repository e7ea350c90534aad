// RUN: qopt-opt "%s" -p fuse-quantized-ops | filecheck "%s"

#unit = #torch.quant<scale = 1.0 : f32, zero_point = 0 : si8>
#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#quarter = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>
#infinite = #torch.quant<scale = 0x7F800000 : f32, zero_point = 0 : si8>
#int32 = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si32>
#last_axis = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>
#axis_2_from_end = #torch.quant<scale = dense<[[0.5], [0.25]]> : tensor<2x1xf32>, zero_point = 0 : si8>
!image = tensor<1x2x4xsi8>
!real_image = tensor<1x2x4xf32>
!matrix = tensor<2x2xsi8>
!real_matrix = tensor<2x2xf32>
!kernel = tensor<2x2x1xsi8>
!real_kernel = tensor<2x2x1xf32>

// CHECK-LABEL: @conv_relu_quantize(
// CHECK-NEXT: torch.quantized.conv(%x, %w) {min = 0.0, y_quant = {{.*}} loc("conv")
// CHECK-NEXT: func.return
func.func @conv_relu_quantize(%x: !image, %w: !kernel) -> !image {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_image
  %w_real = torch.dequantize(%w) {quant = #quarter} : !real_kernel
  %conv = onnx.Conv(%x_real, %w_real) : !real_image loc("conv")
  %relu = onnx.Relu(%conv) : !real_image
  %y = torch.quantize(%relu) {quant = #unit} : !image
  func.return %y : !image
}

// CHECK-LABEL: @a_bias_keeps_its_type_and_scale(
// CHECK-NEXT{LITERAL}: dense<[[11], [-5]]> : tensor<2x1xsi8>
// CHECK-NEXT: torch.quantized.conv({{.*}}bias_quant = #torch.quant<scale = 1.0 : f32, {{.*}} : tensor<1x2x4xf32>
func.func @a_bias_keeps_its_type_and_scale(%x: !image, %w: !kernel) -> !real_image {
  %b = onnx.Constant dense<[11, -5]> : tensor<2xsi8>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_image
  %w_real = torch.dequantize(%w) {quant = #quarter} : !real_kernel
  %b_real = torch.dequantize(%b) {quant = #unit} : tensor<2xf32>
  %y = onnx.Conv(%x_real, %w_real, %b_real) : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @a_run_time_bias_is_added_after(
// CHECK-NEXT: torch.quantized.conv(%x, %w) {{.*}}transposed = true
// CHECK: onnx.Add({{.*}}qopt.float = "it adds a bias that is no finite constant"
func.func @a_run_time_bias_is_added_after(
    %x: !image, %w: !kernel, %b: tensor<2xf32>) -> !real_image {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_image
  %w_real = torch.dequantize(%w) {quant = #quarter} : !real_kernel
  %y = onnx.ConvTranspose(%x_real, %w_real, %b) : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @gemm(
// CHECK-NEXT: %[[W:.*]] = onnx.Transpose(%w)
// CHECK-NEXT: %[[C:.*]] = onnx.Constant dense<[3.0, 4.0]>
// CHECK-NEXT: torch.quantized.matmul(%x, %[[W]], %[[C]])
// CHECK-SAME{LITERAL}: scale = dense<[[0.5, 0.25]]>
// CHECK-SAME: alpha = 3.0
func.func @gemm(%x: !matrix, %w: !matrix) -> !real_matrix {
  %c = onnx.Constant dense<[1.5, 2.0]> : tensor<2xf32>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %w_real = torch.dequantize(%w) {quant = #axis_2_from_end} : !real_matrix
  %y = onnx.Gemm(%x_real, %w_real, %c) {alpha = 3.0, beta = 2.0, transB = true} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @an_added_constant_becomes_the_bias(
// CHECK: torch.quantized.matmul(%x, %w, %c)
// CHECK-NEXT: func.return
func.func @an_added_constant_becomes_the_bias(%x: !matrix, %w: !matrix) -> !real_matrix {
  %c = onnx.Constant dense<[1.5, 2.0]> : tensor<2xf32>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %w_real = torch.dequantize(%w) {quant = #last_axis} : !real_matrix
  %product = onnx.MatMul(%x_real, %w_real) : !real_matrix
  %y = onnx.Add(%c, %product) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @add_and_clip(
// CHECK-NEXT: torch.quantized.add(%x, %w) {min = 0.0, max = 6.0,
// CHECK-NEXT: func.return
func.func @add_and_clip(%x: !matrix, %w: !matrix) -> !real_matrix {
  %six = onnx.Constant dense<6.0> : tensor<f32>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %w_real = torch.dequantize(%w) {quant = #last_axis} : !real_matrix
  %sum = onnx.Add(%x_real, %w_real) : !real_matrix
  %relu = onnx.Relu(%sum) : !real_matrix
  %y = onnx.Clip(%relu, none, %six) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @pools(
// CHECK-NEXT: torch.quantized.average_pool(%x) {kernel_shape = [4],
// CHECK-NEXT: torch.quantized.average_pool(%x) {x_quant
func.func @pools(%x: !image) -> tensor<1x2x1xf32> {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_image
  %local = onnx.AveragePool(%x_real) {kernel_shape = [4]} : tensor<1x2x1xf32>
  %global = onnx.GlobalAveragePool(%x_real) : tensor<1x2x1xf32>
  %y = onnx.Mul(%local, %global) : tensor<1x2x1xf32>
  func.return %y : tensor<1x2x1xf32>
}

// CHECK-LABEL: @a_result_with_two_users_stays_float(
// CHECK-NEXT: torch.quantized.add(%x, %x) {a_quant
// CHECK: onnx.Relu({{.*}}qopt.float = "the input is not quantized"
func.func @a_result_with_two_users_stays_float(%x: !matrix) -> !real_matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %sum = onnx.Add(%x_real, %x_real) : !real_matrix
  %relu = onnx.Relu(%sum) : !real_matrix
  %y = onnx.Mul(%sum, %relu) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @float_weight(
// CHECK: onnx.Conv({{.*}}qopt.float = "the weight is not quantized"
func.func @float_weight(%x: !image, %w: !real_kernel) -> !real_image {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_image
  %y = onnx.Conv(%x_real, %w) : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @run_time_scale(
// CHECK: onnx.MatMul({{.*}}qopt.float = "the scale of the first factor is known only at run time"
func.func @run_time_scale(%x: !matrix, %s: tensor<f32>) -> !real_matrix {
  %real = onnx.DequantizeLinear(%x, %s) : !real_matrix
  %y = onnx.MatMul(%real, %real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @wide_codes(
// CHECK: onnx.Add({{.*}}qopt.float = "the first operand is quantized to int32, which is too wide"
func.func @wide_codes(%x: tensor<2x2xsi32>) -> !real_matrix {
  %x_real = torch.dequantize(%x) {quant = #int32} : !real_matrix
  %y = onnx.Add(%x_real, %x_real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @infinite_scale(
// CHECK: onnx.Relu({{.*}}qopt.float = "the input has a scale that is not finite"
func.func @infinite_scale(%x: !matrix) -> !real_matrix {
  %x_real = torch.dequantize(%x) {quant = #infinite} : !real_matrix
  %y = onnx.Relu(%x_real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @infinite_alpha(
// CHECK: onnx.Gemm({{.*}}qopt.float = "alpha or beta is not finite"
func.func @infinite_alpha(%x: !matrix) -> !real_matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %y = onnx.Gemm(%x_real, %x_real) {alpha = 0x7F800000 : f32} : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @scale_on_summed_axis(
// CHECK: onnx.MatMul({{.*}}qopt.float = "a scale or zero point varies along an axis that is summed"
func.func @scale_on_summed_axis(%w: !matrix) -> !real_matrix {
  %w_real = torch.dequantize(%w) {quant = #last_axis} : !real_matrix
  %y = onnx.MatMul(%w_real, %w_real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @scale_within_a_window(
// CHECK: onnx.GlobalAveragePool({{.*}}qopt.float = "a scale or zero point varies along an axis that is summed"
func.func @scale_within_a_window(%x: tensor<1x1x2xsi8>) -> tensor<1x1x1xf32> {
  %x_real = torch.dequantize(%x) {quant = #last_axis} : tensor<1x1x2xf32>
  %y = onnx.GlobalAveragePool(%x_real) : tensor<1x1x1xf32>
  func.return %y : tensor<1x1x1xf32>
}

// CHECK-LABEL: @run_time_bound(
// CHECK: onnx.Clip({{.*}}qopt.float = "a bound is known only at run time"
func.func @run_time_bound(%x: !matrix, %low: tensor<f32>) -> !real_matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %y = onnx.Clip(%x_real, %low) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @nan_bound(
// CHECK: onnx.Clip({{.*}}qopt.float = "a bound is NaN"
func.func @nan_bound(%x: !matrix) -> !real_matrix {
  %nan = onnx.Constant dense<0x7FC00000> : tensor<f32>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %y = onnx.Clip(%x_real, %nan) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @weight_only(
// CHECK: onnx.MatMul({{.*}}qopt.float = "it is weight-only: the input is not quantized"
func.func @weight_only(%x: !real_matrix, %w: !matrix) -> !real_matrix {
  %w_real = torch.dequantize(%w) {quant = #half} : !real_matrix
  %y = onnx.MatMul(%x, %w_real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @run_time_zero_point(
// CHECK: onnx.Relu({{.*}}qopt.float = "the zero point of the input is known only at run time"
func.func @run_time_zero_point(%x: !matrix, %z: tensor<si8>) -> !real_matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %real = onnx.DequantizeLinear(%x, %s, %z) : !real_matrix
  %y = onnx.Relu(%real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @float_codes(
// CHECK: onnx.Relu({{.*}}qopt.float = "the input has blocked scales or float codes"
func.func @float_codes(%x: tensor<2x2xf8E4M3FN>) -> !real_matrix {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %real = onnx.DequantizeLinear(%x, %s) : !real_matrix
  %y = onnx.Relu(%real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @blocked_scales(
// CHECK: onnx.Relu({{.*}}qopt.float = "the input has blocked scales or float codes"
func.func @blocked_scales(%x: !matrix) -> !real_matrix {
  %s = onnx.Constant dense<[[0.5], [2.0]]> : tensor<2x1xf32>
  %real = onnx.DequantizeLinear(%x, %s) {block_size = 2} : !real_matrix
  %y = onnx.Relu(%real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @integer_arithmetic_is_left(
// CHECK-NOT: qopt.float
// CHECK: func.return
func.func @integer_arithmetic_is_left(%x: tensor<2x2xsi32>) -> tensor<2x2xsi32> {
  %product = onnx.MatMul(%x, %x) : tensor<2x2xsi32>
  %sum = onnx.Add(%product, %x) : tensor<2x2xsi32>
  %y = onnx.Relu(%sum) : tensor<2x2xsi32>
  func.return %y : tensor<2x2xsi32>
}

// A quantize that cannot be absorbed gives no reason. Each case after this one changes one thing.
// CHECK-LABEL: @a_table(
// CHECK-NEXT: onnx.Constant {{.*}} : tensor<256xsi8>
// CHECK-NEXT: qint.lookup(%x, 
// CHECK-NEXT: func.return
func.func @a_table(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %f = onnx.Tanh(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_for_a_per_channel_result(
// CHECK: %f = onnx.Tanh(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_a_per_channel_result(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %f = onnx.Tanh(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #last_axis} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_for_a_per_channel_input(
// CHECK: %f = onnx.Tanh(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_a_per_channel_input(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #last_axis} : !real_matrix
  %f = onnx.Tanh(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_for_a_wide_input(
// CHECK: %f = onnx.Tanh(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_a_wide_input(%x: tensor<2x2xsi32>) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #int32} : !real_matrix
  %f = onnx.Tanh(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_for_a_wide_result(
// CHECK: %f = onnx.Tanh(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_a_wide_result(%x: !matrix) -> tensor<2x2xsi32> {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %f = onnx.Tanh(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #int32} : tensor<2x2xsi32>
  func.return %y : tensor<2x2xsi32>
}

// CHECK-LABEL: @no_table_for_a_negative_scale(
// CHECK: %f = onnx.Tanh(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_a_negative_scale(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %f = onnx.Tanh(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #torch.quant<scale = -1.0 : f32, zero_point = 0 : si8>} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_for_two_tensors(
// CHECK: %f = onnx.Div(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_two_tensors(%x: !matrix, %w: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %w_real = torch.dequantize(%w) {quant = #half} : !real_matrix
  %f = onnx.Div(%x_real, %w_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_for_a_constant_vector(
// CHECK: %f = onnx.Div(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_for_a_constant_vector(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %c = onnx.Constant dense<[2.0, 3.0]> : tensor<2xf32>
  %f = onnx.Div(%x_real, %c) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @no_table_where_the_rank_grows(
// CHECK: %f = onnx.Div(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_where_the_rank_grows(%x: !matrix) -> tensor<1x2x2xsi8> {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %c = onnx.Constant dense<2.0> : tensor<1x1x1xf32>
  %f = onnx.Div(%x_real, %c) : tensor<1x2x2xf32>
  %y = torch.quantize(%f) {quant = #unit} : tensor<1x2x2xsi8>
  func.return %y : tensor<1x2x2xsi8>
}

// CHECK-LABEL: @no_table_across_elements(
// CHECK: %f = onnx.Softmax(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_across_elements(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %f = onnx.Softmax(%x_real) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}

// One of the codes would divide an integer by zero.
// CHECK-LABEL: @no_table_if_a_code_is_refused(
// CHECK: %f = onnx.Cast(
// CHECK-NEXT: torch.quantize(%f)
func.func @no_table_if_a_code_is_refused(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %whole = onnx.Cast(%x_real) : tensor<2x2xsi32>
  %c = onnx.Constant dense<100> : tensor<si32>
  %ratio = onnx.Div(%c, %whole) : tensor<2x2xsi32>
  %f = onnx.Cast(%ratio) : !real_matrix
  %y = torch.quantize(%f) {quant = #unit} : !matrix
  func.return %y : !matrix
}
