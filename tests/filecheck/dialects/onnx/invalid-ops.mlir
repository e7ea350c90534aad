// RUN: qopt-opt "%s" --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{onnx.Relu 'act': the result has shape [2], not tensor<3xf32>}}
  %y = onnx.Relu(%x) : tensor<3xf32> loc("act")
  func.return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{onnx.Relu: the result has float32 elements, not tensor<2xf64>}}
  %y = onnx.Relu(%x) : tensor<2xf64>
  func.return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{onnx.Relu: unknown attribute 'alpha'}}
  %y = onnx.Relu(%x) {alpha = 0.1} : tensor<2xf32>
  func.return
}

// -----

func.func @f(%a: tensor<2xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{onnx.Add: shapes [2] and [3] do not broadcast}}
  %y = onnx.Add(%a, %b) : tensor<3xf32>
  func.return
}

// -----

func.func @f(%a: tensor<2xf32>, %b: tensor<2xsi8>) {
  // expected-error @+1 {{onnx.Add: operands of one element type are needed, not float32 and int8}}
  %y = onnx.Add(%a, %b) : tensor<2xf32>
  func.return
}

// -----

func.func @f(%x: tensor<1x4x8xf32>, %w: tensor<4x2x3xf32>) {
  // expected-error @+1 {{onnx.Conv: group 3 does not divide the first dimension of weight [4, 2, 3]}}
  %y = onnx.Conv(%x, %w) {group = 3} : tensor<1x4x6xf32>
  func.return
}

// -----

func.func @f(%x: tensor<1x4x8xf32>, %w: tensor<4x2x3xf32>) {
  // expected-error @+1 {{onnx.Conv: strides must lie in 1..2^31, but is [0]}}
  %y = onnx.Conv(%x, %w) {group = 2, strides = [0]} : tensor<1x4x6xf32>
  func.return
}

// -----

func.func @f(%x: tensor<1x4x8xf32>, %w: tensor<4x2x3xf32>) {
  // expected-error @+1 {{onnx.Conv: kernel_shape [5] contradicts weight [4, 2, 3]}}
  %y = onnx.Conv(%x, %w) {group = 2, kernel_shape = [5]} : tensor<1x4x6xf32>
  func.return
}

// -----

func.func @f(%x: tensor<1x4x8xf32>, %w: tensor<4x2x3xf32>) {
  // expected-error @+1 {{onnx.Conv: 'auto_pad' must be one of}}
  %y = onnx.Conv(%x, %w) {group = 2, auto_pad = "SAME"} : tensor<1x4x8xf32>
  func.return
}

// -----

func.func @f(%x: tensor<1x4x8xf32>) {
  // expected-error @+1 {{onnx.MaxPool: attribute 'kernel_shape' is missing}}
  %y = onnx.MaxPool(%x) : tensor<1x4x1xf32>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{onnx.MatMul: cannot multiply shapes [2, 3] and [2, 3]}}
  %y = onnx.MatMul(%x, %x) : tensor<2x3xf32>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{onnx.Transpose: perm [0, 0] is no permutation of 2 axes}}
  %y = onnx.Transpose(%x) {perm = [0, 0]} : tensor<2x2xf32>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  %shape = onnx.Constant dense<[4, -1]> : tensor<2xsi64>
  // expected-error @+1 {{onnx.Reshape: cannot reshape [2, 3] to [4, -1]}}
  %y = onnx.Reshape(%x, %shape) : tensor<4x?xf32>
  func.return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  %scale = onnx.Constant dense<0.0> : tensor<f32>
  // expected-error @+1 {{onnx.QuantizeLinear: cannot quantize with a scale of 0.0}}
  %y = onnx.QuantizeLinear(%x, %scale) : tensor<2xui8>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xsi8>, %s: tensor<2xf32>) {
  // expected-error @+1 {{onnx.DequantizeLinear: scale has length 2, but axis 1 has length 3}}
  %y = onnx.DequantizeLinear(%x, %s) : tensor<2x3xf32>
  func.return
}

// -----

func.func @f(
    %x: tensor<1x12x3xsi8>,
    %w: tensor<24x3x3xsi8>,
    %s: tensor<f32>,
    %ws: tensor<72xf32>,
    %z: tensor<si8>) {
  // expected-error @+1 {{onnx.QLinearConv: w_scale has length 72, but the output channel axis has length 24}}
  %y = onnx.QLinearConv(%x, %s, %z, %w, %ws, %z, %s, %z) {group = 4} : tensor<1x24x1xsi8>
  func.return
}

// -----

func.func @f(%a: tensor<2x2xsi8>, %s: tensor<f32>, %z: tensor<si8>) {
  // expected-error @+1 {{onnx.QGemm: y_scale and y_zero_point must be given together}}
  %y = onnx.QGemm(%a, %s, %z, %a, %s, %z, none, %s) : tensor<2x2xsi8>
  func.return
}

// -----

func.func @f(%x: tensor<65536x1xf32>, %y: tensor<65536xf32>) {
  // expected-error @+1 {{beyond the limit of 2 GiB}}
  %sum = onnx.Add(%x, %y) : tensor<65536x65536xf32>
  func.return
}
