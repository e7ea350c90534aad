// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tflite-micro}' | filecheck "%s"

// Where a target's own kernel does not apply, the op runs as written, and says why.
#x = #torch.quant<scale = 0.125 : f32, zero_point = 3 : si8>
#y = #torch.quant<scale = 0.3 : f32, zero_point = 5 : si8>
#unit = #torch.quant<scale = 0.00390625 : f32, zero_point = -128 : si8>
#huge = #torch.quant<scale = 1.0e4 : f32, zero_point = 0 : si8>
#tiny = #torch.quant<scale = 1.0e-9 : f32, zero_point = 0 : si8>
#negative = #torch.quant<scale = -0.125 : f32, zero_point = 3 : si8>
#unsigned = #torch.quant<scale = 0.125 : f32, zero_point = 3 : ui8>
#nibble = #torch.quant<scale = 0.125 : f32, zero_point = 3 : si4>
#wide = #torch.quant<scale = 0.125 : f32, zero_point = 0 : si16>
#shifted = #torch.quant<scale = 0.125 : f32, zero_point = 3 : si16>
!real = tensor<2x8xf32>
!codes = tensor<2x8xsi8>
!wide = tensor<2x8xsi16>

// CHECK-LABEL: @clamped(
// CHECK: qopt.unverified = "{{.*}}: the target's kernel for it is not known, so it runs as written"
func.func @clamped(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %s = onnx.Sigmoid(%a) : !real
  %b = onnx.Relu(%s) : !real
  %y = torch.quantize(%b) {quant = #x} : !codes
  return %y : !codes
}

// CHECK-LABEL: @negative_scale(
// CHECK: qopt.unverified = "{{.*}}: the target's kernel needs one positive float32 scale for each tensor, so it runs as written"
func.func @negative_scale(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #negative} : !codes
  return %y : !codes
}

// CHECK-LABEL: @four_bits(
// CHECK: qopt.unverified = "{{.*}}: the target has no kernel for int4 codes, so it runs as written"
func.func @four_bits(%x: !codes) -> tensor<2x8xsi4> {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #nibble} : tensor<2x8xsi4>
  return %y : tensor<2x8xsi4>
}

// CHECK-LABEL: @wide_zero_point(
// CHECK: qopt.unverified = "{{.*}}: the target's 16-bit codes have no zero point, so it runs as written"
func.func @wide_zero_point(%x: !wide) -> !wide {
  %a = torch.dequantize(%x) {quant = #shifted} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #wide} : !wide
  return %y : !wide
}

// CHECK-LABEL: @another_type(
// CHECK: qopt.unverified = "{{.*}}: the target's kernel cannot change the type of the codes, so it runs as written"
func.func @another_type(%x: !codes) -> tensor<2x8xui8> {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #unsigned} : tensor<2x8xui8>
  return %y : tensor<2x8xui8>
}

// CHECK-LABEL: @large_multiplier(
// CHECK: qopt.unverified = "{{.*}}: its multiplier would overflow the target's kernel, so it runs as written"
func.func @large_multiplier(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #huge} : !real
  %b = onnx.LeakyRelu(%a) : !real
  %y = torch.quantize(%b) {quant = #x} : !codes
  return %y : !codes
}

// CHECK-LABEL: @logistic_grid(
// CHECK: qopt.unverified = "{{.*}}: the target's kernel has one grid for its result, and this is another, so it runs as written"
func.func @logistic_grid(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #x} : !codes
  return %y : !codes
}

// CHECK-LABEL: @logistic_scale(
// CHECK: qopt.unverified = "{{.*}}: the input's scale is out of the range of the target's kernel, so it runs as written"
func.func @logistic_scale(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #huge} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #unit} : !codes
  return %y : !codes
}

// CHECK-LABEL: @wide_logistic(
// CHECK: qopt.unverified = "{{.*}}: the scales are out of the range of the target's 16-bit kernel, so it runs as written"
func.func @wide_logistic(%x: !wide) -> !wide {
  %a = torch.dequantize(%x) {quant = #wide} : !real
  %b = onnx.Sigmoid(%a) : !real
  %y = torch.quantize(%b) {quant = #wide} : !wide
  return %y : !wide
}

// CHECK-LABEL: @wide_hard_swish(
// CHECK: qopt.unverified = "{{.*}}: the target has no hard swish for these codes and scales, so it runs as written"
func.func @wide_hard_swish(%x: !wide) -> !wide {
  %a = torch.dequantize(%x) {quant = #wide} : !real
  %b = onnx.HardSwish(%a) : !real
  %y = torch.quantize(%b) {quant = #wide} : !wide
  return %y : !wide
}

// CHECK-LABEL: @wide_prelu(
// CHECK: qopt.unverified = "{{.*}}: the target's 16-bit kernel is not known, so it runs as written"
func.func @wide_prelu(%x: !wide) -> !wide {
  %a = torch.dequantize(%x) {quant = #wide} : !real
  %b = onnx.PRelu(%a, %a) : !real
  %y = torch.quantize(%b) {quant = #wide} : !wide
  return %y : !wide
}

// CHECK-LABEL: @softmax_grid(
// CHECK: qopt.unverified = "{{.*}}: the target's softmax needs a scale of 1/256 and zero point -128, so it runs as written"
func.func @softmax_grid(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Softmax(%a) : !real
  %y = torch.quantize(%b) {quant = #x} : !codes
  return %y : !codes
}

// CHECK-LABEL: @softmax_scale(
// CHECK: qopt.unverified = "{{.*}}: the input's scale is out of the range of the target's softmax, so it runs as written"
func.func @softmax_scale(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #tiny} : !real
  %b = onnx.Softmax(%a) : !real
  %y = torch.quantize(%b) {quant = #unit} : !codes
  return %y : !codes
}

// CHECK-LABEL: @long_softmax(
// CHECK: qopt.unverified = "{{.*}}: the sum of so many exponentials could overflow the target's softmax, so it runs as written"
func.func @long_softmax(%x: tensor<1x4096xsi8>) -> tensor<1x4096xsi8> {
  %a = torch.dequantize(%x) {quant = #x} : tensor<1x4096xf32>
  %b = onnx.Softmax(%a) : tensor<1x4096xf32>
  %y = torch.quantize(%b) {quant = #unit} : tensor<1x4096xsi8>
  return %y : tensor<1x4096xsi8>
}

// CHECK-LABEL: @dynamic_mean(
// CHECK: qopt.unverified = "{{.*}}: the number of its terms is not known, or too large for an int32 sum, so it runs as written"
func.func @dynamic_mean(%x: tensor<?x8xsi8>) -> tensor<1x1xsi8> {
  %a = torch.dequantize(%x) {quant = #x} : tensor<?x8xf32>
  %b = onnx.ReduceMean(%a) : tensor<1x1xf32>
  %y = torch.quantize(%b) {quant = #x} : tensor<1x1xsi8>
  return %y : tensor<1x1xsi8>
}

// CHECK-LABEL: @run_time_axes(
// CHECK: qopt.unverified = "{{.*}}: the list of axes is known only at run time, so it runs as written"
func.func @run_time_axes(%x: !codes, %axes: tensor<1xsi64>) -> tensor<?x?xsi8> {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.ReduceSum(%a, %axes) : tensor<?x?xf32>
  %y = torch.quantize(%b) {quant = #x} : tensor<?x?xsi8>
  return %y : tensor<?x?xsi8>
}

// CHECK-LABEL: @concat(
// CHECK: qopt.unverified = "{{.*}}: the target's concatenation changes the grid of uint8 codes only, so it runs as written"
func.func @concat(%x: !codes) -> tensor<4x8xsi8> {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Concat(%a, %a) {axis = 0} : tensor<4x8xf32>
  %y = torch.quantize(%b) {quant = #y} : tensor<4x8xsi8>
  return %y : tensor<4x8xsi8>
}
