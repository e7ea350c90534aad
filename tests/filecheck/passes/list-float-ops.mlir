// RUN: qopt-opt "%s" -p list-float-ops | filecheck "%s"

#unit = #torch.quant<scale = 1.0 : f32, zero_point = 0 : si8>
#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
!matrix = tensor<2x2xsi8>
!real_matrix = tensor<2x2xf32>

// CHECK-LABEL: @float_arithmetic(
// CHECK: onnx.Mul({{.*}}qopt.float = "it is not between a dequantize and a quantize, or has no integer form"
func.func @float_arithmetic(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = onnx.Mul(%x, %x) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @a_pattern_gave_the_reason(
// CHECK: onnx.Relu({{.*}}qopt.float = "the input is not quantized"
func.func @a_pattern_gave_the_reason(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = onnx.Relu(%x) {qopt.float = "the input is not quantized"} : tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @run_time_scale(
// CHECK: onnx.QuantizeLinear({{.*}}qopt.float = "a scale is known only at run time"
func.func @run_time_scale(%x: tensor<2xf32>, %scale: tensor<f32>) -> tensor<2xui8> {
  %y = onnx.QuantizeLinear(%x, %scale) : tensor<2xui8>
  func.return %y : tensor<2xui8>
}

// CHECK-LABEL: @a_fused_op_computes_with_floats(
// CHECK: torch.quantized.requantize({{.*}}qopt.float
func.func @a_fused_op_computes_with_floats(%x: tensor<2xsi8>) -> tensor<2xsi8> {
  %y = torch.quantized.requantize(%x) {x_quant = #half, y_quant = #unit} : tensor<2xsi8>
  func.return %y : tensor<2xsi8>
}

// CHECK-LABEL: @moves_edges_and_integers_are_not_listed(
// CHECK-NOT: qopt.float
func.func @moves_edges_and_integers_are_not_listed(%x: !real_matrix) -> !matrix {
  %turned = onnx.Transpose(%x) : !real_matrix
  %codes = qint.quantize(%turned) {scale = 0.5 : f32} : !matrix
  %y = onnx.Relu(%codes) {qopt.float = "an old mark"} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @weight_only(
// CHECK: onnx.MatMulNBits({{.*}}qopt.float = "it is weight-only: the input is not quantized"
func.func @weight_only(%x: tensor<1x16xf32>, %w: tensor<2x1x8xui8>, %scales: tensor<2xf32>) -> tensor<1x2xf32> {
  %y = onnx.MatMulNBits(%x, %w, %scales) {K = 16, N = 2, bits = 4, block_size = 16} : tensor<1x2xf32>
  func.return %y : tensor<1x2xf32>
}
