// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target=tflite}' | filecheck "%s"

#x = #torch.quant<scale = 0.125 : f32, zero_point = 3 : si8>
#y = #torch.quant<scale = 0.3 : f32, zero_point = 5 : si8>
!real = tensor<2x8xf32>
!codes = tensor<2x8xsi8>

// CHECK-LABEL: @resize_grid(
// CHECK: qopt.unverified = "{{.*}}: the target's resize cannot change the scale or zero point, so it runs as written"
func.func @resize_grid(%x: !codes) -> tensor<2x16xsi8> {
  %sizes = onnx.Constant dense<[2, 16]> : tensor<2xsi64>
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Resize(%a, none, none, %sizes) {mode = "linear"} : tensor<2x16xf32>
  %y = torch.quantize(%b) {quant = #y} : tensor<2x16xsi8>
  return %y : tensor<2x16xsi8>
}

// CHECK-LABEL: @resize_mode(
// CHECK: qopt.unverified = "{{.*}}: the target has no such resize, so it runs as written"
func.func @resize_mode(%x: !codes) -> tensor<2x16xsi8> {
  %sizes = onnx.Constant dense<[2, 16]> : tensor<2xsi64>
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Resize(%a, none, none, %sizes) {mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"} : tensor<2x16xf32>
  %y = torch.quantize(%b) {quant = #x} : tensor<2x16xsi8>
  return %y : tensor<2x16xsi8>
}

// CHECK-LABEL: @resize_by_scales(
// CHECK: qopt.unverified = "{{.*}}: the target's resize takes sizes, not scales, so it runs as written"
func.func @resize_by_scales(%x: !codes) -> tensor<2x16xsi8> {
  %scales = onnx.Constant dense<[1.0, 2.0]> : tensor<2xf32>
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.Resize(%a, none, %scales) {mode = "linear"} : tensor<2x16xf32>
  %y = torch.quantize(%b) {quant = #x} : tensor<2x16xsi8>
  return %y : tensor<2x16xsi8>
}

// CHECK-LABEL: @resize_drifts(
// CHECK: qopt.unverified = "{{.*}}: the target's kernel would read beyond the image, so it runs as written"
func.func @resize_drifts(%x: tensor<2x2xsi8>) -> tensor<2x1200xsi8> {
  %sizes = onnx.Constant dense<[2, 1200]> : tensor<2xsi64>
  %a = torch.dequantize(%x) {quant = #x} : tensor<2x2xf32>
  %b = onnx.Resize(%a, none, none, %sizes) {mode = "linear", coordinate_transformation_mode = "asymmetric"} : tensor<2x1200xf32>
  %y = torch.quantize(%b) {quant = #x} : tensor<2x1200xsi8>
  return %y : tensor<2x1200xsi8>
}
