// RUN: %roundtrip

// CHECK-LABEL: @edges(
func.func @edges(%x: tensor<?x2xf32>, %w: tensor<3x2xsi8>) {
  // CHECK-NEXT: %codes = torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8, limits = [0, 127]>} : tensor<?x2xui8>
  %codes = torch.quantize(%x) {quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8, limits = [0, 127]>} : tensor<?x2xui8>
  // CHECK-NEXT: %real = torch.dequantize(%w) {quant = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>} : tensor<3x2xf32>
  %real = torch.dequantize(%w) {quant = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>} : tensor<3x2xf32>
  func.return
}

// CHECK-LABEL: @fused(
func.func @fused(
    %x: tensor<1x2x4xui8>,
    %w: tensor<2x2x1xsi8>,
    %m: tensor<4x2xsi8>,
    %bias: tensor<2x1xsi8>) {
  // CHECK-NEXT: %conv = torch.quantized.conv(%x, %w, %bias) {x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, w_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>, bias_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<1x2x4xf32>
  %conv = torch.quantized.conv(%x, %w, %bias) {x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, w_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>, bias_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} : tensor<1x2x4xf32>
  // CHECK-NEXT: %product = torch.quantized.matmul(%x, %m) {y_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, w_quant = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>, alpha = 2.0} : tensor<1x2x2xui8>
  %product = torch.quantized.matmul(%x, %m) {y_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, w_quant = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>, alpha = 2.0} : tensor<1x2x2xui8>
  // CHECK-NEXT: %sum = torch.quantized.add(%x, %x) {min = 0.0, a_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, b_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<1x2x4xf32>
  %sum = torch.quantized.add(%x, %x) {min = 0.0, a_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, b_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<1x2x4xf32>
  // CHECK-NEXT: %clipped = torch.quantized.requantize(%x) {max = 6.0, y_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>, x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<1x2x4xsi8>
  %clipped = torch.quantized.requantize(%x) {max = 6.0, y_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>, x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<1x2x4xsi8>
  // CHECK-NEXT: %mean = torch.quantized.average_pool(%x) {kernel_shape = [2], x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<1x2x3xf32>
  %mean = torch.quantized.average_pool(%x) {kernel_shape = [2], x_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>} : tensor<1x2x3xf32>
  func.return
}

// CHECK-LABEL: @product(
func.func @product(%x: tensor<4xui8>) {
  // CHECK-NEXT: %mul = torch.quantized.mul(%x, %x) {a_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, b_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : ui8>} : tensor<4xf32>
  %mul = torch.quantized.mul(%x, %x) {a_quant = #torch.quant<scale = 0.5 : f32, zero_point = 10 : ui8>, b_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : ui8>} : tensor<4xf32>
  func.return
}
