// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=onnxruntime-avx2}' | filecheck "%s" --check-prefixes CHECK,ORT
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=fbgemm}' | filecheck "%s" --check-prefixes CHECK,FBGEMM
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=qnnpack}' | filecheck "%s" --check-prefixes CHECK,QNNPACK
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=xnnpack}' | filecheck "%s" --check-prefixes CHECK,XNNPACK
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tflite}' | filecheck "%s" --check-prefixes CHECK,TFLITE
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tosa}' | filecheck "%s" --check-prefixes CHECK,TOSA

#x = #torch.quant<scale = 0.5 : f32, zero_point = 3 : ui8>
#y = #torch.quant<scale = 0.25 : f32, zero_point = 5 : ui8>
#w = #torch.quant<scale = 0.125 : f32, zero_point = 0 : si8>
!real = tensor<1x8x4x4xf32>
!image = tensor<1x8x4x4xui8>

// CHECK-LABEL: @quantize(
// ORT-NEXT: qint.quantize(%x) {zero_point = 3 : ui8, scale = 0.5 : f32}
// FBGEMM-NEXT: qint.quantize(%x) {{.*}} formula = "reciprocal_fma"}
// QNNPACK-NEXT: qint.quantize(%x) {{.*}} formula = "reciprocal_fma"}
// XNNPACK-NEXT: qint.quantize(%x) {{.*}} formula = "reciprocal", qopt.unverified
// TFLITE-NEXT: qint.quantize(%x) {rounding = "half_away",
// TOSA-NEXT: qint.quantize(%x) {{.*}} formula = "reciprocal", qopt.unverified
func.func @quantize(%x: !real) -> !image {
  %y = torch.quantize(%x) {quant = #x} : !image
  func.return %y : !image
}

// The bias is 1.5 steps of the accumulator. fbgemm keeps the half; the others round it.
// CHECK-LABEL: @depthwise(
// ORT: qint.conv({{.*}}) {pads = [1, 1, 1, 1], group = 8}
// ORT-NEXT: qint.rescale_float({{.*}}) {zero_point = 5 : ui8, multiplier = 0.25 : f32, qopt.unverified = "{{.*}} with float bias, run-time weights was not compared"}
// FBGEMM: qint.conv({{.*}} pair_saturation = true}
// FBGEMM-NEXT: qint.rescale_float({{.*}} offset = 1.5, multiplier = 0.25 : f32, overflows = true, qopt
// QNNPACK: onnx.Constant dense<2> : tensor<si32>
// QNNPACK-NEXT: qint.conv({{.*}} group = 8}
// XNNPACK: qint.rescale_float({{.*}} qopt.unverified = "xnnpack: conv of uint8 codes and int8 weights was not compared"}
// TFLITE: qint.rescale({{.*}} shift = 32 : si32, multiplier = 1073741824 : si32, double_rounding = true
// TOSA: qint.rescale({{.*}}) {rounding = "half_up", {{.*}} multiplier = 1073741824 : si32, qopt
func.func @depthwise(%x: !image, %w: tensor<8x1x3x3xsi8>) -> !image {
  %bias = onnx.Constant dense<0.09375> : tensor<f32>
  %y = torch.quantized.conv(%x, %w, %bias)
      {x_quant = #x, w_quant = #w, y_quant = #y, group = 8, pads = [1, 1, 1, 1]} : !image
  func.return %y : !image
}

// CHECK-LABEL: @matmul(
// ORT: qint.matmul({{.*}}) {pair_saturation = true}
// FBGEMM: qint.matmul(%x, %w, %0) : tensor
// TFLITE: qint.rescale_float({{.*}}) {rounding = "half_away", zero_point = 5 : ui8, multiplier = 0.25,
func.func @matmul(%x: !image, %w: tensor<4x4xsi8>) -> !image {
  %y = torch.quantized.matmul(%x, %w) {x_quant = #x, w_quant = #w, y_quant = #y} : !image
  func.return %y : !image
}

// CHECK-LABEL: @add(
// ORT-NEXT: qint.add_float(%a, %b) {{.*}} scale = 0.25 : f32}
// FBGEMM-NEXT: qint.add_float(%a, %b) {{.*}} formula = "fbgemm"}
// QNNPACK-NEXT: qint.add(%a, %b) {rounding = "half_away", {{.*}} shift = 20 : si32, {{.*}} a_multiplier = 2097152
// XNNPACK-NEXT: qint.add(%a, %b) {rounding = "half_up", {{.*}} shift = 19 : si32, {{.*}} a_multiplier = 1048576
// TFLITE-NEXT: qint.rescale(%a) {x_zero_point = 3 : ui8, multiplier = 1048576 : si32}
// TFLITE-NEXT: qint.rescale({{.*}} multiplier = 1073741824 : si32, double_rounding = true}
// TFLITE-NEXT: qint.rescale(%b) {x_zero_point = 5 : ui8, multiplier = 1048576 : si32}
// TFLITE-NEXT: qint.rescale({{.*}} multiplier = 1073741824 : si32, double_rounding = true}
// TOSA-NEXT: qint.rescale(%a) {{.*}} shift = 11 : si32, {{.*}} multiplier = 1073741824 : si32}
// TFLITE-NEXT: qint.add(
// TFLITE-NEXT: qint.rescale({{.*}} shift = 48 : si32
func.func @add(%a: !image, %b: !image) -> !image {
  %y = torch.quantized.add(%a, %b) {a_quant = #x, b_quant = #y, y_quant = #y} : !image
  func.return %y : !image
}

// CHECK-LABEL: @broadcast(
// QNNPACK-NEXT: qint.add_float(%a, %b) {{.*}} formula = "fbgemm"}
func.func @broadcast(%a: !image, %b: tensor<1xui8>) -> !image {
  %y = torch.quantized.add(%a, %b) {a_quant = #x, b_quant = #y, y_quant = #y} : !image
  func.return %y : !image
}

// CHECK-LABEL: @max_pool(
// FBGEMM-NEXT: onnx.MaxPool(%x) {{.*}}pads = [1, 1]
// QNNPACK: onnx.Pad(%x, {{.*}} {mode = "edge"} : tensor<1x2x10xui8>
// QNNPACK-NEXT: onnx.MaxPool({{.*}}) {kernel_shape = [2], dilations = [2]}
func.func @max_pool(%x: tensor<1x2x8xui8>) -> tensor<1x2x8xui8> {
  %y = onnx.MaxPool(%x) {kernel_shape = [2], dilations = [2], pads = [1, 1]} : tensor<1x2x8xui8>
  func.return %y : tensor<1x2x8xui8>
}

// CHECK-LABEL: @mul(
// CHECK-NEXT: qint.mul(%a, %b) {a_zero_point = 3 : ui8, b_zero_point = 3 : ui8}
// ORT-NEXT: qint.rescale_float({{.*}} zero_point_inside = true
// FBGEMM-NEXT: qint.rescale_float({{.*}} multiplier = 0.5 : f32, overflows = true}
// TFLITE-NEXT: qint.rescale({{.*}} double_rounding = true
func.func @mul(%a: !image, %b: !image) -> !image {
  %y = torch.quantized.mul(%a, %b) {a_quant = #x, b_quant = #x, y_quant = #x} : !image
  func.return %y : !image
}

// CHECK-LABEL: @pool(
// ORT-NEXT: qint.average_pool_float(%x) {{.*}} scale = 0.5 : f32}
// FBGEMM-NEXT: qint.average_pool_float(%x) {{.*}} formula = "fbgemm"}
// QNNPACK-NEXT: qint.average_pool_float(%x) {{.*}} count_include_pad = true, {{.*}} formula = "qnnpack"}
// XNNPACK-NEXT: qint.average_pool(%x) {{.*}} rounding = "half_away", qopt
// TFLITE-NEXT: qint.average_pool(%x) {{.*}} rounding = "half_away"}
// TOSA-NEXT: qint.average_pool(%x) {{.*}} rounding = "half_away", zero_point = 3 : ui8, x_zero_point = 3
func.func @pool(%x: !image) -> !image {
  %y = torch.quantized.average_pool(%x)
      {x_quant = #x, y_quant = #x, kernel_shape = [3, 3], pads = [1, 1, 1, 1]} : !image
  func.return %y : !image
}
