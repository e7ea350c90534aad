// RUN: not qopt-opt "%s" -t tosa 2>&1 | filecheck "%s"

// CHECK:      refusals.mlir{{.*}}these ops cannot be exported
// CHECK-NEXT: qint.matmul 'pairs': TOSA's sums do not saturate in pairs
// CHECK-NEXT: qint.matmul 'short': its sums may overflow 12 bits
// CHECK-NEXT: qint.rescale 'wraps': its operand may wrap around in int32
// CHECK-NEXT: qint.rescale 'wide': its values may need more than TOSA's 32 bits
// CHECK-NEXT: qint.add_float 'float': it has no exact form in TOSA
// CHECK-NEXT: lower-to-integer{target=tosa}
func.func @main(%x: tensor<2x4xui8>, %sums: tensor<4xsi32>) -> tensor<2x4xui8> {
  %w = onnx.Constant dense<100> : tensor<4x4xsi8>
  %a = qint.matmul(%x, %w) {pair_saturation = true} : tensor<2x4xsi32> loc("pairs")
  %b = qint.matmul(%x, %w) {bits = 12} : tensor<2x4xsi32> loc("short")
  %c = qint.rescale(%sums) {multiplier = 3, shift = 20, double_rounding = true} : tensor<4xsi8> loc("wraps")
  %d = qint.rescale(%sums) {multiplier = 3} : tensor<4xsi64> loc("wide")
  %e = qint.add_float(%x, %x) {a_scale = 0.5 : f32, b_scale = 0.5 : f32, scale = 0.5 : f32} : tensor<2x4xui8> loc("float")
  func.return %e : tensor<2x4xui8>
}
