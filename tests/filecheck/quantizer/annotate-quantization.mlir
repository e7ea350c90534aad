// RUN: qopt-opt "%s" --split-input-file -p annotate-quantization | filecheck "%s"

// CHECK-LABEL: @ops_with_an_integer_form(
// CHECK: onnx.MatMul(%x, %w) {qopt.quantize = true}
// CHECK-NEXT: onnx.Relu(%product) {qopt.quantize = true}
// CHECK-NEXT: onnx.Softmax(%relu) :
func.func @ops_with_an_integer_form(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %w = onnx.Constant dense<[[1.0, 0.5], [-2.0, 0.25]]> : tensor<2x2xf32>
  %product = onnx.MatMul(%x, %w) : tensor<1x2xf32>
  %relu = onnx.Relu(%product) : tensor<1x2xf32>
  %y = onnx.Softmax(%relu) : tensor<1x2xf32>
  func.return %y : tensor<1x2xf32>
}

// -----

// CHECK-LABEL: @infinite_weight(
// CHECK: onnx.MatMul(%x, %w) {qopt.float = "a weight or bias is not finite"}
func.func @infinite_weight(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %w = onnx.Constant dense<0x7F800000> : tensor<2x2xf32>
  %y = onnx.MatMul(%x, %w) : tensor<1x2xf32>
  func.return %y : tensor<1x2xf32>
}

// -----

// CHECK-LABEL: @float64(
// CHECK: onnx.MatMul(%x, %x) {qopt.float = "only float32 is quantized"}
func.func @float64(%x: tensor<2x2xf64>) -> tensor<2x2xf64> {
  %y = onnx.MatMul(%x, %x) : tensor<2x2xf64>
  func.return %y : tensor<2x2xf64>
}

// -----

// CHECK-LABEL: @rows_of_a_constant_table(
// CHECK: onnx.Gather(%table, %rows) :
func.func @rows_of_a_constant_table(%rows: tensor<3xsi64>) -> tensor<3x2xf32> {
  %table = onnx.Constant dense<[[1.0, 0.5], [-2.0, 0.25]]> : tensor<2x2xf32>
  %y = onnx.Gather(%table, %rows) : tensor<3x2xf32>
  func.return %y : tensor<3x2xf32>
}
