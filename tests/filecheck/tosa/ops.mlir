// RUN: qopt-opt "%s" --split-input-file -t tosa | filecheck "%s"

// Unsigned codes are centred at the edges, the row that no window reaches is cropped, and the
// image stays channels-last between the layers.
// CHECK:      // Input 'x': uint8
// CHECK:      "tosa.bitwise_xor"(%arg0
// CHECK:      "tosa.slice"{{.*}} -> tensor<1x2x3x3xi8>
// CHECK:      "tosa.transpose"{{.*}}perms = array<i32: 0, 2, 3, 1>
// CHECK:      "tosa.conv2d"{{.*}}stride = array<i64: 2, 2>{{.*}} -> tensor<1x2x2x2xi32>
// CHECK-NOT:  tosa.transpose
// CHECK:      "tosa.rescale"{{.*}}<DOUBLE_ROUND>, per_channel = true
// CHECK-NOT:  tosa.transpose
// CHECK:      "tosa.avg_pool2d"
// CHECK-NOT:  tosa.transpose
// CHECK:      profiles = [pro_int], extensions = [doubleround]
func.func @main(%x: tensor<1x2x4x4xui8> {qopt.name = "x"}) -> tensor<1x2x1x1xsi8> {
  %w = onnx.Constant dense<3> : tensor<2x2x1x1xsi8>
  %a = qint.conv(%x, %w) {strides = [2, 2]} : tensor<1x2x2x2xsi32>
  %b = qint.rescale(%a) {multiplier = 1073741824, shift = dense<[[[34]], [[35]]]> : tensor<2x1x1xsi32>, rounding = "half_away", double_rounding = true} : tensor<1x2x2x2xsi8>
  %c = qint.average_pool(%b) {rounding = "half_away"} : tensor<1x2x1x1xsi8>
  func.return %c : tensor<1x2x1x1xsi8>
}

// -----

// TOSA's rescale cannot round to even.
// CHECK:     // qint.rescale
// CHECK-NOT: tosa.rescale
// CHECK:     "tosa.arithmetic_right_shift"
// CHECK:     extensions = [int16]
func.func @main(%x: tensor<4xsi32>) -> tensor<4xsi8> {
  %y = qint.rescale(%x) {multiplier = 1073741825, shift = 40} : tensor<4xsi8>
  func.return %y : tensor<4xsi8>
}
