// RUN: qopt-opt "%s" -p fuse-mul-add --check-each | qopt-opt | filecheck "%s"
// RUN: qopt check "%s" --against npu-sim --strict | filecheck "%s" --check-prefix PEER

// PEER: 4 of 4 layers judged
func.func @main(%x: tensor<64xf32>, %w: tensor<64xf32>, %b: tensor<64xf32>, %s: tensor<f32>)
    -> tensor<64xf32> {
  // CHECK-NOT: onnx.Mul
  // CHECK: npu.mul_add(%x, %w, %b) : tensor<64xf32> loc("shift")
  %product = onnx.Mul(%x, %w) : tensor<64xf32> loc("scale")
  %sum = onnx.Add(%product, %b) : tensor<64xf32> loc("shift")
  // This product broadcasts, so it stays.
  // CHECK-NEXT: onnx.Mul
  // CHECK-NEXT: onnx.Add
  %scaled = onnx.Mul(%sum, %s) : tensor<64xf32> loc("gain")
  %y = onnx.Add(%scaled, %x) : tensor<64xf32> loc("skip")
  func.return %y : tensor<64xf32>
}
