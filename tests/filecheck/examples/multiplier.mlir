// RUN: qopt-opt %examples/multiplier.mlir -p lower-to-integer | filecheck "%s"

// 0.052 * 2.39 / 0.112 is 1.1096, or 1191469986 / 2^30.
// CHECK-NOT: f32
// CHECK: %[[SUMS:.*]] = qint.conv(%x, %w, %{{.*}}) : tensor<1x2x6x6xsi32> loc("conv")
// CHECK-NEXT: qint.rescale(%[[SUMS]]) {zero_point = 128 : ui8, shift = 30 : si32, multiplier = 1191469986 : si32}
// CHECK-NEXT: func.return
