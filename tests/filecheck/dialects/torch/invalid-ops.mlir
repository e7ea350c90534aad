// RUN: qopt-opt "%s" --split-input-file --verify-diagnostics | filecheck "%s"

// CHECK: torch.quantize: attribute 'quant' is missing
func.func @f(%x: tensor<2x3xf32>) {
  %y = torch.quantize(%x) : tensor<2x3xui8>
  func.return
}

// -----

// CHECK: torch.quantize: 'quant' must be a #torch.quant
func.func @f(%x: tensor<2x3xf32>) {
  %y = torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32>} : tensor<2x3xui8>
  func.return
}

// -----

// CHECK: torch.quantize: {{.*}}scale
func.func @f(%x: tensor<2x3xf32>) {
  %y = torch.quantize(%x) {quant = #torch.quant<scale = 0x7FC00000 : f32, zero_point = 10 : ui8>} : tensor<2x3xui8>
  func.return
}

// -----

// CHECK: torch.quantize: cannot quantize to uint8 codes in [0, 300]
func.func @f(%x: tensor<2x3xf32>) {
  %y = torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8, limits = [0, 300]>} : tensor<2x3xui8>
  func.return
}

// -----

// CHECK: torch.dequantize: x has int8 codes, but a uint8 zero point
func.func @f(%x: tensor<3x3xsi8>) {
  %y = torch.dequantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<3x3xf32>
  func.return
}

// -----

// CHECK: torch.dequantize: x's scale has shape [2], which does not fit [3, 3]
func.func @f(%x: tensor<3x3xsi8>) {
  %y = torch.dequantize(%x) {quant = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>} : tensor<3x3xf32>
  func.return
}

// -----

// CHECK: torch.quantized.requantize: the result must be float
func.func @f(%x: tensor<3x3xsi8>) {
  %y = torch.quantized.requantize(%x) {x_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<3x3xsi8>
  func.return
}

// -----

// CHECK: torch.quantized.requantize: min 6.0 is not below max 0.0
func.func @f(%x: tensor<3x3xsi8>) {
  %y = torch.quantized.requantize(%x) {min = 6.0, max = 0.0, x_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<3x3xf32>
  func.return
}

// -----

// CHECK: torch.quantized.matmul: an integer bias and bias_quant must be given together
func.func @f(%x: tensor<3x3xsi8>) {
  %y = torch.quantized.matmul(%x, %x, %x) {x_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>, w_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<3x3xf32>
  func.return
}
