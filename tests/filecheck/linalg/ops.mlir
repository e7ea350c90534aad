// RUN: qopt-opt "%s" --split-input-file -t linalg | filecheck "%s"

// Unsigned codes and their zero point move down by 128, and the padding holds that zero point.
// CHECK:      // Input 'arg0': uint8 [1, 2, 4, 4]
// CHECK:      func.func @main(%arg0: tensor<1x2x4x4xi8>, {{.*}}) -> (tensor<1x2x4x5xi8>)
// CHECK:      %[[ZERO:.*]] = arith.constant -8 : i8
// CHECK-NEXT: tensor.pad {{.*}} low[0, 0, 0, 2] high[0, 0, 1, 0]
// CHECK:      tensor.yield %[[ZERO]]
// CHECK:      linalg.conv_2d_nhwc_hwcf_q
// CHECK:      linalg.conv_2d_ngchw_gfchw_q
// CHECK:      linalg.depthwise_conv_2d_nhwc_hwc_q
// CHECK:      // qint.rescale narrow
// CHECK-NOT:  i128
// CHECK:      arith.shrsi {{.*}} : i64
// CHECK:      // qint.rescale wide
// CHECK:      arith.muli {{.*}} : i128
func.func @convolutions(%x: tensor<1x2x4x4xui8>, %w: tensor<2x2x2x2xsi8>,
    %grouped: tensor<4x1x2x2xsi8>, %depthwise: tensor<2x1x2x2xsi8>) -> tensor<1x2x4x5xui8> {
  %zero = onnx.Constant dense<120> : tensor<ui8>
  %a = qint.conv(%x, %w, %zero) {pads = [0, 2, 1, 0]} : tensor<1x2x4x5xsi32>
  %b = qint.conv(%x, %grouped, %zero) {group = 2} : tensor<1x4x3x3xsi32>
  %c = qint.conv(%x, %depthwise, %zero) {group = 2} : tensor<1x2x3x3xsi32>
  %d = qint.rescale(%a) {multiplier = 1073741827, shift = 38} : tensor<1x2x4x5xui8> loc("narrow")
  %e = qint.rescale(%a) {multiplier = 1152921504606846977, shift = 70} : tensor<1x2x4x5xui8> loc("wide")
  func.return %d : tensor<1x2x4x5xui8>
}

// -----

// CHECK: func.func @main
// CHECK: arith.constant dense<"0x01FF0203"> : tensor<2x2xi8>
// CHECK: linalg.quantized_matmul {{.*}} -> tensor<6x2xi32>
// CHECK: linalg.transpose {{.*}} permutation = [0, 2, 1]
// CHECK: linalg.quantized_batch_matmul {{.*}} -> tensor<2x3x3xi32>
// CHECK: iterator_types = ["parallel", "parallel", "parallel", "reduction"]
// CHECK: arith.addi {{.*}} : i64
func.func @products(%x: tensor<2x3x2xsi8>) -> tensor<2x3x2xsi32> {
  %w = onnx.Constant dense<[[1, -1], [2, 3]]> : tensor<2x2xsi8>
  %a = qint.matmul(%x, %w) : tensor<2x3x2xsi32>
  %t = onnx.Transpose(%x) {perm = [0, 2, 1]} : tensor<2x2x3xsi8>
  %b = qint.matmul(%x, %t) : tensor<2x3x3xsi32>
  %c = qint.matmul(%x, %w) : tensor<2x3x2xsi64>
  func.return %a : tensor<2x3x2xsi32>
}

// -----

// CHECK: // It computes in f64
// CHECK: linalg.pooling_nchw_max
// CHECK: linalg.pooling_nchw_sum
// CHECK: tensor.extract_slice %arg0[0, 0, 2, 0] [1, 2, 2, 4] [1, 1, 1, 1]
// CHECK: tensor.concat dim(3)
func.func @pools(%x: tensor<1x2x4x4xsi8>) -> tensor<1x2x2x8xf64> {
  %a = onnx.MaxPool(%x) {kernel_shape = [2, 2]} : tensor<1x2x3x3xsi8>
  %b = qint.average_pool(%x) : tensor<1x2x1x1xsi8>
  %c, %d = onnx.Split(%x) {axis = 2} : tensor<1x2x2x4xsi8>, tensor<1x2x2x4xsi8>
  %e = onnx.Concat(%d, %c) {axis = -1} : tensor<1x2x2x8xsi8>
  %f = qint.dequantize(%e) {scale = 0.5 : f32} : tensor<1x2x2x8xf64>
  func.return %f : tensor<1x2x2x8xf64>
}
