// RUN: not qopt-opt "%s" -t linalg 2>&1 | filecheck "%s"

// CHECK:      refusals.mlir{{.*}}these ops cannot be exported
// CHECK-NEXT: onnx.Softmax 'first', 'second': it has no exact form in linalg
// CHECK-NEXT: qint.dequantize 'half': float16 elements are not supported
// CHECK-NEXT: onnx.Reshape 'free': its shape, axes or indices depend on the values of the inputs
// CHECK-NEXT: onnx.Tanh 'last': it has no exact form in linalg
func.func @main(%x: tensor<4xf32>, %shape: tensor<2xsi64>) -> tensor<?x?xf32> {
  %a = onnx.Softmax(%x) : tensor<4xf32> loc("first")
  %b = onnx.Softmax(%a) : tensor<4xf32> loc("second")
  %c = qint.quantize(%b) {scale = 0.5 : f32} : tensor<4xsi8>
  %d = qint.dequantize(%c) {scale = 0.5 : f32} : tensor<4xf16> loc("half")
  %e = onnx.Reshape(%b, %shape) : tensor<?x?xf32> loc("free")
  %f = onnx.Tanh(%e) : tensor<?x?xf32> loc("last")
  func.return %f : tensor<?x?xf32>
}
