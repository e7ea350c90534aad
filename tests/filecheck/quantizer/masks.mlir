// RUN: python -c "import numpy as n, sys; n.savez(sys.argv[1], n.random.default_rng(0).normal(size=(32, 4)).astype('f'), n.float32(n.arange(4) > n.arange(32)[:, None] % 3 + 1))" "%t.npz"
// RUN: qopt-opt "%s" --split-input-file -p 'annotate-quantization,calibrate{data="%t.npz" observer=minmax},insert-qdq' | filecheck "%s"
// RUN: qopt-opt "%s" --split-input-file -p 'annotate-quantization,calibrate{data="%t.npz" observer=percentile},insert-qdq' | filecheck "%s"
// RUN: qopt-opt "%s" --split-input-file -p 'annotate-quantization,calibrate{data="%t.npz" observer=histogram},insert-qdq' | filecheck "%s"

// CHECK-LABEL: @times_float32_max
// CHECK: %scores = onnx.MatMul
// CHECK-NEXT: %bias = onnx.Mul(%padding, %huge) {qopt.float = "
// CHECK-NEXT: %masked = onnx.Add(%scores, %bias) {{.*}}qopt.float = "{{.*}}spans -3.403e+38
// CHECK-NEXT: %p = onnx.Softmax(%masked)
// CHECK: %[[Q:.*]] = onnx.QuantizeLinear(%p,
// CHECK: %[[P:.*]] = onnx.DequantizeLinear(%[[Q]],
// CHECK: onnx.MatMul(%[[P]],
func.func @times_float32_max(%x: tensor<1x4xf32>, %padding: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %w = onnx.Constant dense<[[1.0, 0.5, -1.0, 0.25], [-0.5, 1.0, 0.5, 1.0], [0.25, -1.0, 1.0, 0.5], [1.0, 0.25, 0.5, -1.0]]> : tensor<4x4xf32>
  %huge = onnx.Constant dense<-3.4028235e38> : tensor<f32>
  %scores = onnx.MatMul(%x, %w) : tensor<1x4xf32>
  %bias = onnx.Mul(%padding, %huge) : tensor<1x4xf32>
  %masked = onnx.Add(%scores, %bias) : tensor<1x4xf32>
  %p = onnx.Softmax(%masked) : tensor<1x4xf32>
  %y = onnx.MatMul(%p, %w) : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}

// -----

// CHECK-LABEL: @times_1e4
// CHECK: %scores = onnx.MatMul
// CHECK-NEXT: %bias = onnx.Mul(%padding, %huge) {qopt.float = "
// CHECK-NEXT: %masked = onnx.Add(%scores, %bias) {{.*}}qopt.float = "{{.*}}spans -1e+04
// CHECK-NEXT: %p = onnx.Softmax(%masked)
// CHECK: %[[Q:.*]] = onnx.QuantizeLinear(%p,
// CHECK: %[[P:.*]] = onnx.DequantizeLinear(%[[Q]],
// CHECK: onnx.MatMul(%[[P]],
func.func @times_1e4(%x: tensor<1x4xf32>, %padding: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %w = onnx.Constant dense<[[1.0, 0.5, -1.0, 0.25], [-0.5, 1.0, 0.5, 1.0], [0.25, -1.0, 1.0, 0.5], [1.0, 0.25, 0.5, -1.0]]> : tensor<4x4xf32>
  %huge = onnx.Constant dense<-1.0e4> : tensor<f32>
  %scores = onnx.MatMul(%x, %w) : tensor<1x4xf32>
  %bias = onnx.Mul(%padding, %huge) : tensor<1x4xf32>
  %masked = onnx.Add(%scores, %bias) : tensor<1x4xf32>
  %p = onnx.Softmax(%masked) : tensor<1x4xf32>
  %y = onnx.MatMul(%p, %w) : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}

// -----

// CHECK-LABEL: @plus_1e9
// CHECK: %scores = onnx.MatMul
// CHECK-NEXT: %masked = onnx.Add(%scores, %bias) {{.*}}qopt.float = "{{.*}}spans -1e+09
// CHECK-NEXT: %p = onnx.Softmax(%masked)
// CHECK: %[[Q:.*]] = onnx.QuantizeLinear(%p,
// CHECK: %[[P:.*]] = onnx.DequantizeLinear(%[[Q]],
// CHECK: onnx.MatMul(%[[P]],
func.func @plus_1e9(%x: tensor<1x4xf32>, %padding: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %w = onnx.Constant dense<[[1.0, 0.5, -1.0, 0.25], [-0.5, 1.0, 0.5, 1.0], [0.25, -1.0, 1.0, 0.5], [1.0, 0.25, 0.5, -1.0]]> : tensor<4x4xf32>
  %bias = onnx.Constant dense<[0.0, 0.0, 0.0, -1.0e9]> : tensor<4xf32>
  %scores = onnx.MatMul(%x, %w) : tensor<1x4xf32>
  %masked = onnx.Add(%scores, %bias) : tensor<1x4xf32>
  %p = onnx.Softmax(%masked) : tensor<1x4xf32>
  %y = onnx.MatMul(%p, %w) : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}

// -----

// CHECK-LABEL: @plus_infinity
// CHECK: %scores = onnx.MatMul
// CHECK-NEXT: %masked = onnx.Add(%scores, %bias) {{.*}}qopt.float = "{{.*}}is not finite
// CHECK-NEXT: %p = onnx.Softmax(%masked)
// CHECK: %[[Q:.*]] = onnx.QuantizeLinear(%p,
// CHECK: %[[P:.*]] = onnx.DequantizeLinear(%[[Q]],
// CHECK: onnx.MatMul(%[[P]],
func.func @plus_infinity(%x: tensor<1x4xf32>, %padding: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %w = onnx.Constant dense<[[1.0, 0.5, -1.0, 0.25], [-0.5, 1.0, 0.5, 1.0], [0.25, -1.0, 1.0, 0.5], [1.0, 0.25, 0.5, -1.0]]> : tensor<4x4xf32>
  %bias = onnx.Constant dense<[0.0, 0.0, 0.0, 0xFF800000]> : tensor<4xf32>
  %scores = onnx.MatMul(%x, %w) : tensor<1x4xf32>
  %masked = onnx.Add(%scores, %bias) : tensor<1x4xf32>
  %p = onnx.Softmax(%masked) : tensor<1x4xf32>
  %y = onnx.MatMul(%p, %w) : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}

// -----

// A large factor only changes the scale.
// CHECK-LABEL: @harmless
// CHECK-NOT: qopt.float
// CHECK: onnx.QuantizeLinear(%scores,
// CHECK: onnx.Constant dense<0> : tensor<ui8>
// CHECK: %[[K:.*]] = onnx.DequantizeLinear
// CHECK-NEXT: %big = onnx.Mul(%{{.*}}, %[[K]]) : tensor
// CHECK: onnx.QuantizeLinear(%big,
func.func @harmless(%x: tensor<1x4xf32>, %padding: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %w = onnx.Constant dense<[[1.0, 0.5, -1.0, 0.25], [-0.5, 1.0, 0.5, 1.0], [0.25, -1.0, 1.0, 0.5], [1.0, 0.25, 0.5, -1.0]]> : tensor<4x4xf32>
  %huge = onnx.Constant dense<-1.0e9> : tensor<f32>
  %scores = onnx.MatMul(%x, %w) : tensor<1x4xf32>
  %big = onnx.Mul(%scores, %huge) : tensor<1x4xf32>
  %y = onnx.MatMul(%big, %w) : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}
