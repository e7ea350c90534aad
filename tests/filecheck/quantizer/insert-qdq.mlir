// RUN: qopt-opt "%s" --split-input-file -p insert-qdq | filecheck "%s"

// The input spans 255 steps of 0.5, and the weight's columns 127 steps of 1 and of 0.25.
// CHECK-LABEL: @a_layer(
// CHECK: onnx.Constant dense<[1.0, 0.25]>
// CHECK{LITERAL}: onnx.Constant dense<[[127, 4], [-2, -127]]> : tensor<2x2xsi8>
// CHECK-NEXT: %[[W:.*]] = onnx.DequantizeLinear(
// CHECK-NEXT: onnx.Constant dense<0.5>
// CHECK: onnx.QuantizeLinear(%x,
// CHECK-NEXT: %[[X:.*]] = onnx.DequantizeLinear(
// CHECK-NEXT: %y = onnx.MatMul(%[[X]], %[[W]]) :
// CHECK-NEXT: func.return %y
func.func @a_layer(%x: tensor<1x2xf32>) -> tensor<1x2xf32> attributes {qopt.range0 = [0.0, 127.5]} {
  %w = onnx.Constant dense<[[127.0, 1.0], [-2.0, -31.75]]> : tensor<2x2xf32>
  %y = onnx.MatMul(%x, %w) {qopt.quantize = true} : tensor<1x2xf32>
  func.return %y : tensor<1x2xf32>
}

// -----

// CHECK-LABEL: @an_unmarked_layer(
// CHECK-NEXT: onnx.MatMul(%x, %x) :
func.func @an_unmarked_layer(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %y = onnx.MatMul(%x, %x) : tensor<2x2xf32>
  func.return %y : tensor<2x2xf32>
}

// -----

// CHECK-LABEL: @a_cheap_op_among_float_ones(
// CHECK-NOT: QuantizeLinear
// CHECK: func.return
func.func @a_cheap_op_among_float_ones(%x: tensor<2xf32>) -> tensor<2xf32> {
  %a = onnx.Softmax(%x) {qopt.range = [0.0, 1.0]} : tensor<2xf32>
  %b = onnx.Add(%a, %a) {qopt.quantize = true, qopt.range = [0.0, 2.0]} : tensor<2xf32>
  %y = onnx.Softmax(%b) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
