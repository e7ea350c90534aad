// RUN: qopt-opt %examples/per-channel.mlir -p lower-to-integer | filecheck "%s"

// The bias joins the accumulator unchanged. The multipliers are 0.0044, 0.0016 and 0.0028.
// CHECK-NOT: f32
// CHECK{LITERAL}: dense<[[[4000]], [[-9000]], [[650]]]> : tensor<3x1x1xsi32>
// CHECK-NEXT: qint.conv(%x, %w, %{{.*}}, %{{.*}}, %{{.*}}) : tensor<1x3x6x6xsi32>
// CHECK-NEXT: qint.rescale
// CHECK-SAME{LITERAL}: shift = dense<[[[38]], [[40]], [[39]]]>
// CHECK-SAME{LITERAL}: multiplier = dense<[[[1209462739]], [[1759218622]], [[1539316269]]]>
// CHECK-NEXT: func.return
