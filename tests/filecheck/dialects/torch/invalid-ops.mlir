// RUN: qopt-opt "%s" --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{torch.quantize: attribute 'quant' is missing}}
  %y = torch.quantize(%x) : tensor<2x3xui8>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{torch.quantize: 'quant' must be a #torch.quant}}
  %y = torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32>} : tensor<2x3xui8>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{torch.quantize: cannot quantize with a scale of nan}}
  %y = torch.quantize(%x) {quant = #torch.quant<scale = 0x7FC00000 : f32, zero_point = 10 : ui8>} : tensor<2x3xui8>
  func.return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{torch.quantize: cannot quantize to uint8 codes in [0, 300]}}
  %y = torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8, limits = [0, 300]>} : tensor<2x3xui8>
  func.return
}

// -----

func.func @f(%x: tensor<3x3xsi8>) {
  // expected-error @+1 {{torch.dequantize: x has int8 codes, but a uint8 zero point}}
  %y = torch.dequantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<3x3xf32>
  func.return
}

// -----

func.func @f(%x: tensor<3x3xsi8>) {
  // expected-error @+1 {{torch.dequantize: x's scale has shape [2], which does not fit [3, 3]}}
  %y = torch.dequantize(%x) {quant = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>} : tensor<3x3xf32>
  func.return
}

// -----

func.func @f(%x: tensor<3x3xsi8>) {
  // expected-error @+1 {{torch.quantized.requantize: the result must be float}}
  %y = torch.quantized.requantize(%x) {x_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<3x3xsi8>
  func.return
}

// -----

func.func @f(%x: tensor<3x3xsi8>) {
  // expected-error @+1 {{torch.quantized.requantize: min 6.0 is not below max 0.0}}
  %y = torch.quantized.requantize(%x) {min = 6.0, max = 0.0, x_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<3x3xf32>
  func.return
}

// -----

func.func @f(%x: tensor<3x3xsi8>) {
  // expected-error @+1 {{torch.quantized.matmul: an integer bias and bias_quant must be given together}}
  %y = torch.quantized.matmul(%x, %x, %x) {x_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>, w_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<3x3xf32>
  func.return
}
