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

// CHECK-LABEL: @static_sizes_are_constants(
// CHECK-NEXT: onnx.Constant dense<[3, 4]> : tensor<2xsi64>
// CHECK-NEXT: onnx.Constant dense<10> : tensor<si64>
// CHECK-NEXT: func.return
func.func @static_sizes_are_constants(%x: tensor<?x3x4xf32>, %y: tensor<2x5xf32>)
    -> (tensor<2xsi64>, tensor<si64>) {
  %shape = onnx.Shape(%x) {start = -2} : tensor<2xsi64>
  %size = onnx.Size(%y) : tensor<si64>
  func.return %shape, %size : tensor<2xsi64>, tensor<si64>
}

// CHECK-LABEL: @a_dynamic_shape_is_read_from_the_codes(
// CHECK-NEXT: onnx.Shape(%x) {end = 1}
// CHECK-NEXT: func.return
func.func @a_dynamic_shape_is_read_from_the_codes(%x: tensor<?x3xui8>, %s: tensor<f32>)
    -> tensor<1xsi64> {
  %real = onnx.DequantizeLinear(%x, %s) : tensor<?x3xf32>
  %shape = onnx.Shape(%real) {end = 1} : tensor<1xsi64>
  func.return %shape : tensor<1xsi64>
}

// CHECK-LABEL: @a_borrowed_op_may_be_random(
// CHECK: onnx.Borrowed(%c)
func.func @a_borrowed_op_may_be_random() -> tensor<2xf32> {
  %c = onnx.Constant dense<1.0> : tensor<2xf32>
  %y = onnx.Borrowed(%c) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @a_dynamic_size_is_measured_at_run_time(
// CHECK-NEXT: onnx.Size(%x)
func.func @a_dynamic_size_is_measured_at_run_time(%x: tensor<?x3xf32>) -> tensor<si64> {
  %y = onnx.Size(%x) : tensor<si64>
  func.return %y : tensor<si64>
}
