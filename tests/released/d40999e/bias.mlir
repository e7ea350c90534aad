// A depthwise QDQ convolution with a float output, as torch-mlir's ONNX importer writes it.
// The accumulator has the scale 0.5 * 1.0, but the int8 bias has the scale 0.25, so channel 4's
// bias, 11 * 0.25 = 2.75, lies between two accumulator steps. torch-mlir's fusion rounds it to 3.
// qopt runs the convolution on integers and keeps 2.75.

module {
  func.func @main(%arg0: !torch.vtensor<[1,24,8,8],f32>) -> !torch.vtensor<[1,24,8,8],f32> attributes {torch.onnx_meta.ir_version = 8 : si64, torch.onnx_meta.opset_version = 17 : si64, torch.onnx_meta.producer_name = "", torch.onnx_meta.producer_version = ""} {
    %0 = torch.operator "onnx.Constant"() {torch.onnx.value = dense_resource<weight> : tensor<24x1x3x3xsi8>} : () -> !torch.vtensor<[24,1,3,3],si8>
    %1 = torch.operator "onnx.Constant"() {torch.onnx.value = dense_resource<bias> : tensor<24xsi8>} : () -> !torch.vtensor<[24],si8>
    %none = torch.constant.none
    %2 = torch.operator "onnx.Constant"() {torch.onnx.value = dense_resource<_> : tensor<f32>} : () -> !torch.vtensor<[],f32>
    %3 = torch.operator "onnx.Constant"() {torch.onnx.value = dense_resource<__1> : tensor<f32>} : () -> !torch.vtensor<[],f32>
    %4 = torch.operator "onnx.Constant"() {torch.onnx.value = dense_resource<__2> : tensor<f32>} : () -> !torch.vtensor<[],f32>
    %5 = torch.operator "onnx.Constant"() {torch.onnx.value = dense_resource<__3> : tensor<si8>} : () -> !torch.vtensor<[],si8>
    %6 = torch.operator "onnx.QuantizeLinear"(%arg0, %2, %5) : (!torch.vtensor<[1,24,8,8],f32>, !torch.vtensor<[],f32>, !torch.vtensor<[],si8>) -> !torch.vtensor<[1,24,8,8],si8>
    %7 = torch.operator "onnx.DequantizeLinear"(%6, %2, %5) : (!torch.vtensor<[1,24,8,8],si8>, !torch.vtensor<[],f32>, !torch.vtensor<[],si8>) -> !torch.vtensor<[1,24,8,8],f32>
    %8 = torch.operator "onnx.DequantizeLinear"(%0, %3, %5) : (!torch.vtensor<[24,1,3,3],si8>, !torch.vtensor<[],f32>, !torch.vtensor<[],si8>) -> !torch.vtensor<[24,1,3,3],f32>
    %9 = torch.operator "onnx.DequantizeLinear"(%1, %4, %5) : (!torch.vtensor<[24],si8>, !torch.vtensor<[],f32>, !torch.vtensor<[],si8>) -> !torch.vtensor<[24],f32>
    %10 = torch.operator "onnx.Conv"(%7, %8, %9) {torch.onnx.group = 24 : si64, torch.onnx.kernel_shape = [3 : si64, 3 : si64], torch.onnx.pads = [1 : si64, 1 : si64, 1 : si64, 1 : si64]} : (!torch.vtensor<[1,24,8,8],f32>, !torch.vtensor<[24,1,3,3],f32>, !torch.vtensor<[24],f32>) -> !torch.vtensor<[1,24,8,8],f32>
    return %10 : !torch.vtensor<[1,24,8,8],f32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      weight: "0x08000000E8E2F118EBF0FFEC1504FFEEEC021D1A061517F005181BF91201F8F5111D08F4F90E1107190BFEE80802EE1DF303ECED03E503F5E60E1CE3FBE41909F91600FCE60700F100F2F3FEFBEF1AFDFAEA0719E308F8E7EFED1B1308F81CF105E31C0AFE04131401ECFA0F0F1316131D0EFCFC13E40208FFE30DE7E6FA18E9E6FDFC15F1ECF8110C1DF6E41BFBF40CF00DE6F2F51219F8E4EEE9010806FF14F709F6E6F104F5F6020CE6E4E509F111FFE4F2E20317E517FAEC151901FA110113FEF2F6F11702061C190807E819F900F1FE03040EE2091011EA161A",
      bias: "0x0800000006F8020E0B0C0D12FE0D040006FBF413F109F005F2EC0DF3",
      _: "0x080000000000003F",
      __1: "0x080000000000803F",
      __2: "0x080000000000803E",
      __3: "0x0800000000"
    }
  }
#-}
