// RUN: qopt-opt "%s" -t linalg --dim batch=2 --dim y:1=3 | filecheck "%s"
// RUN: qopt-opt "%s" -t linalg --dim y:0=2 --dim y:1=3 | filecheck "%s"
// RUN: not qopt-opt "%s" -t linalg 2>&1 | filecheck "%s" --check-prefix MISSING
// RUN: not qopt-opt "%s" -t linalg --dim x:0=2 --dim y:0=4 2>&1 | filecheck "%s" --check-prefix TWICE

// CHECK:   func.func @main(%arg0: tensor<2x1xi8>, %arg1: tensor<2x3xi8>) -> (tensor<2x3xi32>)
// MISSING: dimensions.mlir{{.*}}give --dim batch=SIZE --dim y:1=SIZE
// TWICE:   dimension 'batch' is given two sizes
func.func @model(%x: tensor<?x1xsi8> {qopt.name = "x", qopt.dims = ["batch", ""]},
    %y: tensor<?x?xsi8> {qopt.name = "y", qopt.dims = ["batch", ""]}) -> tensor<?x?xsi32> {
  %z = qint.mul(%x, %y) : tensor<?x?xsi32>
  func.return %z : tensor<?x?xsi32>
}
