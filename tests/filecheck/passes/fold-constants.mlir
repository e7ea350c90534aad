// RUN: qopt-opt "%s" -p fold-constants | filecheck "%s"

// CHECK-LABEL: @weights_are_quantized_at_once(
// CHECK-NEXT{LITERAL}: onnx.Constant dense<[[0], [2], [127]]> : tensor<3x1xsi8>
// CHECK-NEXT: func.return
func.func @weights_are_quantized_at_once() -> tensor<3x1xsi8> {
  %w = onnx.Constant dense<[[0.25, 0.75, 100.0]]> : tensor<1x3xf32>
  %scale = onnx.Constant dense<0.5> : tensor<f32>
  %turned = onnx.Transpose(%w) : tensor<3x1xf32>
  %codes = onnx.QuantizeLinear(%turned, %scale) : tensor<3x1xsi8>
  func.return %codes : tensor<3x1xsi8>
}

// CHECK-LABEL: @a_dequantize_is_kept(
// CHECK: onnx.DequantizeLinear
func.func @a_dequantize_is_kept() -> tensor<2xf32> {
  %w = onnx.Constant dense<[1, 2]> : tensor<2xsi8>
  %scale = onnx.Constant dense<0.5> : tensor<f32>
  %real = onnx.DequantizeLinear(%w, %scale) : tensor<2xf32>
  func.return %real : tensor<2xf32>
}

// CHECK-LABEL: @a_much_larger_result_is_not_stored(
// CHECK: onnx.Add
func.func @a_much_larger_result_is_not_stored() -> tensor<100x100xf32> {
  %column = onnx.Constant dense<1.0> : tensor<100x1xf32>
  %row = onnx.Constant dense<2.0> : tensor<100xf32>
  %table = onnx.Add(%column, %row) : tensor<100x100xf32>
  func.return %table : tensor<100x100xf32>
}

// CHECK-LABEL: @a_dynamic_type_is_kept(
// CHECK: onnx.Relu
func.func @a_dynamic_type_is_kept() -> tensor<?xf32> {
  %c = onnx.Constant dense<1.0> : tensor<2xf32>
  %y = onnx.Relu(%c) : tensor<?xf32>
  func.return %y : tensor<?xf32>
}

// CHECK-LABEL: @an_input_is_no_constant(
// CHECK: onnx.Add(%x, %c)
func.func @an_input_is_no_constant(%x: tensor<2xf32>) -> tensor<2xf32> {
  %c = onnx.Constant dense<1.0> : tensor<2xf32>
  %y = onnx.Add(%x, %c) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
