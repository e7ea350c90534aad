// RUN: qopt-opt "%s" --split-input-file -p fold-batch-norm | filecheck "%s"

// The factors are 4 / sqrt(3 + 1) and 1 / sqrt(15 + 1).
// CHECK-LABEL: @folds
// CHECK-DAG: %[[W:.*]] = onnx.Constant dense<{{\[+}}6.0{{.*}}2.0{{.*}}> : tensor<2x1x1xf32>
// CHECK-DAG: %[[B:.*]] = onnx.Constant dense<[-7.0{{.*}}, 0.25{{.*}}]> : tensor<2xf32>
// CHECK: %[[Y:.*]] = onnx.Conv(%x, %[[W]], %[[B]])
// CHECK-NEXT: return %[[Y]]
func.func @folds(%x: tensor<1x1x4xf32>) -> tensor<1x2x4xf32> {
  %w = onnx.Constant dense<[[[3.0]], [[8.0]]]> : tensor<2x1x1xf32>
  %scale = onnx.Constant dense<[4.0, 1.0]> : tensor<2xf32>
  %shift = onnx.Constant dense<[1.0, 0.5]> : tensor<2xf32>
  %variance = onnx.Constant dense<[3.0, 15.0]> : tensor<2xf32>
  %c = onnx.Conv(%x, %w) : tensor<1x2x4xf32> loc("conv")
  %y = onnx.BatchNormalization(%c, %scale, %shift, %scale, %variance) {epsilon = 1.0} : tensor<1x2x4xf32>
  func.return %y : tensor<1x2x4xf32>
}

// -----

// CHECK-LABEL: @shared
// CHECK: onnx.BatchNormalization{{.*}}qopt.float = "it does not follow a convolution or Gemm of its own"
func.func @shared(%x: tensor<1x1x4xf32>) -> (tensor<1x2x4xf32>, tensor<1x2x4xf32>) {
  %w = onnx.Constant dense<3.0> : tensor<2x1x1xf32>
  %p = onnx.Constant dense<2.0> : tensor<2xf32>
  %c = onnx.Conv(%x, %w) : tensor<1x2x4xf32>
  %y = onnx.BatchNormalization(%c, %p, %p, %p, %p) : tensor<1x2x4xf32>
  func.return %y, %c : tensor<1x2x4xf32>, tensor<1x2x4xf32>
}

// -----

// CHECK-LABEL: @run_time_parameter(
// CHECK: onnx.BatchNormalization({{.*}}qopt.float = "a parameter is known only at run time"
func.func @run_time_parameter(%x: tensor<1x1x4xf32>, %p: tensor<2xf32>) -> tensor<1x2x4xf32> {
  %w = onnx.Constant dense<3.0> : tensor<2x1x1xf32>
  %b = onnx.Constant dense<1.0> : tensor<2xf32>
  %c = onnx.Conv(%x, %w, %b) : tensor<1x2x4xf32>
  %y = onnx.BatchNormalization(%c, %p, %p, %p, %p) : tensor<1x2x4xf32>
  func.return %y : tensor<1x2x4xf32>
}

// -----

// CHECK-LABEL: @run_time_weight(
// CHECK: onnx.BatchNormalization({{.*}}qopt.float = "the weight is known only at run time"
func.func @run_time_weight(%x: tensor<1x1x4xf32>, %w: tensor<2x1x1xf32>) -> tensor<1x2x4xf32> {
  %b = onnx.Constant dense<1.0> : tensor<2xf32>
  %p = onnx.Constant dense<2.0> : tensor<2xf32>
  %c = onnx.Conv(%x, %w, %b) : tensor<1x2x4xf32>
  %y = onnx.BatchNormalization(%c, %p, %p, %p, %p) : tensor<1x2x4xf32>
  func.return %y : tensor<1x2x4xf32>
}

// -----

// CHECK-LABEL: @run_time_bias(
// CHECK: onnx.BatchNormalization({{.*}}qopt.float = "the bias is known only at run time"
func.func @run_time_bias(%x: tensor<1x1x4xf32>, %b: tensor<2xf32>) -> tensor<1x2x4xf32> {
  %w = onnx.Constant dense<3.0> : tensor<2x1x1xf32>
  %p = onnx.Constant dense<2.0> : tensor<2xf32>
  %c = onnx.Conv(%x, %w, %b) : tensor<1x2x4xf32>
  %y = onnx.BatchNormalization(%c, %p, %p, %p, %p) : tensor<1x2x4xf32>
  func.return %y : tensor<1x2x4xf32>
}

// -----

// CHECK-LABEL: @negative_variance(
// CHECK: onnx.BatchNormalization({{.*}}qopt.float = "folding it gives weights that are not finite"
func.func @negative_variance(%x: tensor<1x1x4xf32>) -> tensor<1x2x4xf32> {
  %w = onnx.Constant dense<3.0> : tensor<2x1x1xf32>
  %b = onnx.Constant dense<1.0> : tensor<2xf32>
  %p = onnx.Constant dense<-2.0> : tensor<2xf32>
  %c = onnx.Conv(%x, %w, %b) : tensor<1x2x4xf32>
  %y = onnx.BatchNormalization(%c, %p, %p, %p, %p) : tensor<1x2x4xf32>
  func.return %y : tensor<1x2x4xf32>
}
