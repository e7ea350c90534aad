// RUN: qopt-opt %examples/bias-scale.mlir -p lower-to-integer | filecheck "%s"

// Channel 4's bias, 2.75, is 6 steps of 0.5 in the accumulator and -0.25 in the dequantize.
// CHECK: qint.quantize(%arg0)
// CHECK{LITERAL}: dense<[[[3]], [[-4]], [[1]], [[7]], [[6]],
// CHECK-NEXT: qint.conv({{.*}}group = 24} : tensor<1x24x8x8xsi32>
// CHECK-NEXT: qint.dequantize({{.*}}) {scale = 0.5,
// CHECK-SAME{LITERAL}: bias = dense<[[[0.0]], [[0.0]], [[0.0]], [[0.0]], [[-0.25]],
// CHECK-NEXT: func.return
