// RUN: qopt-opt %examples/group-conv.mlir -p lower-to-integer | filecheck "%s"

// CHECK-NOT: f32
// CHECK: qint.conv(%x, %w, {{.*}}) {group = 4} : tensor<1x24x4x4xsi32>
// CHECK-NEXT: qint.rescale({{.*}}multiplier = dense<{{[^>]*}}> : tensor<24x1x1xsi32>}
// CHECK-NEXT: func.return
