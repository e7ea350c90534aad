// RUN: qopt-opt %examples/residual-cnn.mlir -p lower-to-integer | filecheck "%s"

// Nothing between the first quantize and the last dequantize is float.
// CHECK: qint.quantize(%x) {{.*}} loc("input.quantize")
// CHECK-NOT: xf32
// CHECK: qint.conv({{.*}} loc("stem")
// CHECK-NOT: xf32
// CHECK: qint.conv({{.*}} loc("conv1")
// CHECK-NOT: xf32
// CHECK: qint.conv({{.*}} loc("conv2")
// CHECK-NOT: xf32
// CHECK: qint.add({{.*}} loc("add")
// CHECK-NEXT: qint.average_pool({{.*}} loc("pool")
// CHECK-NOT: xf32
// CHECK: qint.matmul({{.*}} loc("fc")
// CHECK-NEXT: qint.rescale
// CHECK-NEXT: qint.dequantize
// CHECK-NEXT: func.return
