// RUN: qopt-opt "%s" --split-input-file | filecheck "%s"

// A sum of products is one matrix product, whatever its maps.
// CHECK-LABEL: @contraction(
// CHECK:       onnx.Transpose
// CHECK:       onnx.MatMul
// CHECK-NOT:   onnx.Scan
func.func @contraction(%a: tensor<2x3xf32>, %b: tensor<4x3xf32>, %c: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %r = "linalg.generic"(%a, %b, %c) <{indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>]}> ({
  ^bb0(%x: f32, %y: f32, %sum: f32):
    %p = "arith.mulf"(%x, %y) : (f32, f32) -> f32
    %s = "arith.addf"(%sum, %p) : (f32, f32) -> f32
    "linalg.yield"(%s) : (f32) -> ()
  }) : (tensor<2x3xf32>, tensor<4x3xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %r : tensor<2x4xf32>
}

// -----

// Work on an operand comes before its windows are cut out.
// CHECK-LABEL: @pool(
// CHECK:       onnx.Abs({{.*}}) : tensor<5xf32>
// CHECK:       onnx.Gather({{.*}} : tensor<2x3xf32>
// CHECK:       onnx.ReduceMax
func.func @pool(%a: tensor<5xf32>, %w: tensor<3xf32>, %c: tensor<2xf32>) -> tensor<2xf32> {
  %r = "linalg.generic"(%a, %w, %c) <{indexing_maps = [affine_map<(i, k) -> (i * 2 + k)>, affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>]}> ({
  ^bb0(%x: f32, %unused: f32, %most: f32):
    %p = "math.absf"(%x) : (f32) -> f32
    %s = "arith.maximumf"(%most, %p) : (f32, f32) -> f32
    "linalg.yield"(%s) : (f32) -> ()
  }) : (tensor<5xf32>, tensor<3xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %r : tensor<2xf32>
}

// -----

// Any other reduction runs in order.
// CHECK-LABEL: @in_order(
// CHECK:       onnx.Scan
// CHECK:       onnx.Sub({{.*}}) : tensor<2xf32>
func.func @in_order(%a: tensor<2x3xf32>, %c: tensor<2xf32>) -> tensor<2xf32> {
  %r = "linalg.generic"(%a, %c) <{indexing_maps = [affine_map<(i, k) -> (i, k)>, affine_map<(i, k) -> (i)>]}> ({
  ^bb0(%x: f32, %rest: f32):
    %s = "arith.subf"(%x, %rest) : (f32, f32) -> f32
    "linalg.yield"(%s) : (f32) -> ()
  }) : (tensor<2x3xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %r : tensor<2xf32>
}

// -----

// TOSA's cast rounds and saturates, and ONNX's does neither.
// CHECK-LABEL: @cast(
// CHECK:       onnx.Round
// CHECK:       onnx.Max
// CHECK:       onnx.Min
// CHECK-NEXT:  onnx.Cast({{.*}} : tensor<2xi8>
func.func @cast(%a: tensor<2xf32>) -> tensor<2xi8> {
  %r = "tosa.cast"(%a) : (tensor<2xf32>) -> tensor<2xi8>
  return %r : tensor<2xi8>
}
