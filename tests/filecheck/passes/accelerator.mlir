// RUN: cd "%S" && qopt-opt "%s" -p 'convert-torch-to-qint{target="accelerator.toml"}' | filecheck "%s" --check-prefixes CHECK,NPU
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=onnxruntime-arm}' | filecheck "%s" --check-prefixes CHECK,ORT
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=XNNPACK-Arm}' | filecheck "%s" --check-prefixes CHECK,XNNPACK

#x = #torch.quant<scale = 0.75 : f32, zero_point = 3 : si8>
#y = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>
#w = #torch.quant<scale = 0.015625 : f32, zero_point = 0 : si8>
!codes = tensor<4x4xsi8>

// The multiplier is 3/64: 192 / 2^12 in eight bits, but the shift ends at 10.
// CHECK-LABEL: @matmul(
// NPU: qint.matmul({{.*}}) {bits = 20, saturates = true}
// NPU-NEXT: qint.rescale({{.*}}) {rounding = "floor", shift = 10 : si32, multiplier = 48 : si32}
func.func @matmul(%x: !codes, %w: !codes) -> !codes {
  %y = torch.quantized.matmul(%x, %w) {x_quant = #x, w_quant = #w, y_quant = #y} : !codes
  func.return %y : !codes
}

// CHECK-LABEL: @add(
// NPU-NEXT: qint.add(%a, %b) {rounding = "floor", shift = 6 : si32, {{.*}} a_multiplier = 192 : si32, b_multiplier = 64 : si32}
// ORT-NEXT: qint.add(%a, %b) {rounding = "half_away", shift = 20 : si32, {{.*}} a_multiplier = 3145728
func.func @add(%a: !codes, %b: !codes) -> !codes {
  %y = torch.quantized.add(%a, %b) {a_quant = #x, b_quant = #y, y_quant = #y} : !codes
  func.return %y : !codes
}

// CHECK-LABEL: @mul(
// CHECK-NEXT: qint.mul(%a, %b)
// ORT-NEXT: qint.rescale_float({{.*}} zero_point_inside = true, fused = true}
// XNNPACK-NEXT: qint.rescale({{.*}}) {rounding = "half_up", shift = 31 : si32, multiplier = 1610612736 : si32}
func.func @mul(%a: !codes, %b: !codes) -> !codes {
  %y = torch.quantized.mul(%a, %b) {a_quant = #x, b_quant = #y, y_quant = #y} : !codes
  func.return %y : !codes
}
