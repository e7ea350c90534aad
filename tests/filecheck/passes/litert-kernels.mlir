// RUN: qopt-opt "%s" -p 'fuse-quantized-ops{keep_kernels=true},convert-torch-to-qint{target=tflite}' | filecheck "%s"

#x = #torch.quant<scale = 0.125 : f32, zero_point = 3 : si8>
#y = #torch.quant<scale = 0.3 : f32, zero_point = 5 : si8>
#unit = #torch.quant<scale = 0.00390625 : f32, zero_point = -128 : si8>
!real = tensor<2x8xf32>
!codes = tensor<2x8xsi8>

// CHECK-LABEL: @softmax(
// CHECK: onnx.ReduceMax(%x
// CHECK: qint.lookup{{.*}} tensor<2x8xsi32>
// CHECK: onnx.ReduceSum{{.*}} tensor<2x1xsi32>
// CHECK: qint.leading_zeros
// CHECK: qint.mul_high{{.*}} tensor<2x8xsi32>
// CHECK-NEXT: qint.shift_right
// CHECK-NEXT: qint.rescale{{.*}}zero_point = -128
func.func @softmax(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Softmax(%a) : !real
  %y = torch.quantize(%b) {quant = #unit} : !codes
  return %y : !codes
}

// CHECK-LABEL: @logistic(
// CHECK: qint.lookup(%x
func.func @logistic(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #unit} : !codes
  return %y : !codes
}

// CHECK-LABEL: @square_root(
// CHECK: qint.lookup(%x
// CHECK-NOT: unverified
func.func @square_root(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Sqrt(%a) : !real
  %y = torch.quantize(%b) {quant = #y} : !codes
  return %y : !codes
}

// CHECK-LABEL: @leaky_relu(
// CHECK-COUNT-2: qint.rescale{{.*}} double_rounding
// CHECK-NEXT: qint.add
func.func @leaky_relu(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.LeakyRelu(%a) : !real
  %y = torch.quantize(%b) {quant = #y} : !codes
  return %y : !codes
}

// CHECK-LABEL: @mean(
// CHECK: onnx.ReduceSum{{.*}} tensor<1x1xsi32>
// CHECK-NEXT: qint.rescale{{.*}}x_zero_point = 48 {{.*}} double_rounding
func.func @mean(%x: !codes) -> tensor<1x1xsi8> {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.ReduceMean(%a) : tensor<1x1xf32>
  %y = torch.quantize(%b) {quant = #y} : tensor<1x1xsi8>
  return %y : tensor<1x1xsi8>
}

// CHECK-LABEL: @sub(
// CHECK: qint.add{{.*}}b_multiplier = -1
// CHECK-NEXT: qint.rescale{{.*}}min = 5
func.func @sub(%x: !codes, %w: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = torch.dequantize(%w) {quant = #y} : !real
  %c = onnx.Sub(%a, %b) : !real
  %d = onnx.Relu(%c) : !real
  %y = torch.quantize(%d) {quant = #y} : !codes
  return %y : !codes
}

// CHECK-LABEL: @bilinear(
// CHECK-COUNT-2: onnx.Gather(%x
// CHECK-NEXT: qint.add{{.*}}rounding = "half_away", shift = 10
func.func @bilinear(%x: !codes) -> tensor<2x16xsi8> {
  %sizes = onnx.Constant dense<[2, 16]> : tensor<2xsi64>
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Resize(%a, none, none, %sizes) {mode = "linear"} : tensor<2x16xf32>
  %y = torch.quantize(%b) {quant = #x} : tensor<2x16xsi8>
  return %y : tensor<2x16xsi8>
}
