// RUN: python -c "import numpy as n, sys; n.save(sys.argv[1], n.float32([[-1, 2], [3, 0.5]]))" "%t.npy"
// RUN: qopt-opt "%s" --split-input-file -p 'calibrate{data="%t.npy"}' | filecheck "%s"

// CHECK-LABEL: @ranges(
// CHECK-SAME: qopt.range0 = [-1.000000e+00 : f64, 3.000000e+00 : f64]
// CHECK-NEXT: onnx.Add(%x, %x) {qopt.quantize = true, qopt.range = [-2.0, 6.0]}
func.func @ranges(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %y = onnx.Add(%x, %x) {qopt.quantize = true} : tensor<1x2xf32>
  func.return %y : tensor<1x2xf32>
}

// -----

// CHECK-LABEL: @next_to_overflow(
// CHECK: onnx.Mul({{.*}}qopt.float = "{{.*}} spans {{.*}}, next to overflow"
func.func @next_to_overflow(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %huge = onnx.Constant dense<1.0e38> : tensor<f32>
  %y = onnx.Mul(%x, %huge) {qopt.quantize = true} : tensor<1x2xf32> loc("y")
  func.return %y : tensor<1x2xf32>
}

// -----

// CHECK-LABEL: @overflow(
// CHECK: onnx.Mul({{.*}}qopt.float = "{{.*}} is not finite"
func.func @overflow(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %large = onnx.Constant dense<1.0e20> : tensor<f32>
  %scaled = onnx.Mul(%x, %large) : tensor<1x2xf32>
  %y = onnx.Mul(%scaled, %scaled) {qopt.quantize = true} : tensor<1x2xf32> loc("y")
  func.return %y : tensor<1x2xf32>
}

// -----

// CHECK-LABEL: @a_mask(
// CHECK: onnx.Mul({{.*}}qopt.float = "huge values flow through it"
// CHECK: onnx.Add({{.*}}qopt.float = "{{.*}} spans {{.*}}: steps of {{.*}} would leave an output {{.*}} dB"
func.func @a_mask(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %zero = onnx.Constant dense<0.0> : tensor<f32>
  %huge = onnx.Constant dense<-1.0e4> : tensor<f32>
  %negative = onnx.Less(%x, %zero) : tensor<1x2xi1>
  %padding = onnx.Cast(%negative) : tensor<1x2xf32>
  %bias = onnx.Mul(%padding, %huge) {qopt.quantize = true} : tensor<1x2xf32>
  %masked = onnx.Add(%x, %bias) {qopt.quantize = true} : tensor<1x2xf32>
  %y = onnx.Relu(%masked) : tensor<1x2xf32>
  func.return %y : tensor<1x2xf32>
}
