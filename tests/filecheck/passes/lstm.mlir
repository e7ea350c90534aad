// RUN: qopt-opt "%s" -p convert-torch-to-qint | filecheck "%s" --check-prefixes CHECK,EXACT
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tflite}' | filecheck "%s" --check-prefixes CHECK,LITERT
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tflite-micro}' | filecheck "%s" --check-prefixes CHECK,MICRO
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tosa}' | filecheck "%s" --check-prefix TOSA

#h = #torch.quant<scale = 0.0078125 : f32, zero_point = -4 : si8>
#w = #torch.quant<scale = 0.015625 : f32, zero_point = 0 : si8>
#sum = #torch.quant<scale = 0.000244140625 : f32, zero_point = 0 : si16>
#gate = #torch.quant<scale = 0.000030517578125 : f32, zero_point = 0 : si16>
!codes = tensor<1x2xsi16>

// CHECK-LABEL: @product(
// CHECK: qint.matmul(%h, %r,
// EXACT-NEXT: qint.add({{.*}}, %a) {shift = 31 {{.*}} b_multiplier = 2147483648
// LITERT-NEXT: qint.rescale({{.*}} double_rounding = true} : tensor<1x2xsi32>
// LITERT-NEXT: qint.add({{.*}}, %a) : tensor<1x2xsi16>
// MICRO-NEXT: qint.rescale({{.*}} double_rounding = true} : tensor<1x2xsi16>
// MICRO-NEXT: qint.add({{.*}}, %a) : tensor<1x2xsi16>
// TOSA: qopt.unverified = "tosa: its integer LSTM is not known
func.func @product(%h: tensor<1x2xsi8>, %r: tensor<2x2xsi8>, %a: !codes) -> !codes {
  %y = tflite.lstm_product(%h, %r, none, %a) {x_quant = #h, w_quant = #w, y_quant = #sum} : !codes
  func.return %y : !codes
}

// CHECK-LABEL: @forget(
// CHECK-NEXT: qint.mul(%f, %c) : tensor<1x2xsi32>
// EXACT-NEXT: qint.rescale({{.*}}) {shift = 45 : si32, multiplier = 1073741824 : si32}
// LITERT-NEXT: qint.rescale({{.*}}) {rounding = "half_away", shift = 45 : si32, multiplier = 1073741824 : si32}
// MICRO-NEXT: qint.rescale({{.*}} double_rounding = true}
func.func @forget(%f: !codes, %c: !codes) -> !codes {
  %y = tflite.lstm_mul(%f, %c) {a_quant = #gate, b_quant = #sum, y_quant = #sum} : !codes
  func.return %y : !codes
}

// CHECK-LABEL: @activation(
// CHECK-NEXT: onnx.Constant {{.*}} : tensor<65536xsi16>
// CHECK-NEXT: qint.lookup(%x,
func.func @activation(%x: !codes) -> !codes {
  %y = tflite.lstm_activation(%x) {function = "sigmoid", x_quant = #sum, y_quant = #gate} : !codes
  func.return %y : !codes
}
