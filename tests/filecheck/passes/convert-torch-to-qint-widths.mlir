// RUN: python -c "import sys; open(sys.argv[1], 'w').write('base = \"tflite\"\nmultiplier_bits = 16')" "%t.toml"
// RUN: qopt-opt "%s" -p 'convert-torch-to-qint{target="%t.toml"}' | filecheck "%s"

#x = #torch.quant<scale = 0.125 : f32, zero_point = 3 : si8>
!real = tensor<2x8xf32>
!codes = tensor<2x8xsi8>

// CHECK-LABEL: @short_multipliers(
// CHECK: qopt.unverified = "{{.*}}: the target's kernel is known only at its usual widths, so it runs as written"
func.func @short_multipliers(%x: !codes) -> !codes {
  %a = torch.dequantize(%x) {quant = #x} : !real
  %b = onnx.LeakyRelu(%a) : !real
  %y = torch.quantize(%b) {quant = #x} : !codes
  return %y : !codes
}
