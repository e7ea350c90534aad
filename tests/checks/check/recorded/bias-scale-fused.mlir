module {
  func.func @main(%arg0: !torch.vtensor<[1,24,8,8],f32>) -> !torch.vtensor<[1,24,8,8],f32> attributes {torch.onnx_meta.ir_version = 8 : si64, torch.onnx_meta.opset_version = 17 : si64, torch.onnx_meta.producer_name = "", torch.onnx_meta.producer_version = ""} {
    %int14 = torch.constant.int 14
    %float2.500000e-01 = torch.constant.float 2.500000e-01
    %float1.000000e00 = torch.constant.float 1.000000e+00
    %int24 = torch.constant.int 24
    %false = torch.constant.bool false
    %int0 = torch.constant.int 0
    %int1 = torch.constant.int 1
    %0 = torch.vtensor.literal(dense<"0xE8E2F118EBF0FFEC1504FFEEEC021D1A061517F005181BF91201F8F5111D08F4F90E1107190BFEE80802EE1DF303ECED03E503F5E60E1CE3FBE41909F91600FCE60700F100F2F3FEFBEF1AFDFAEA0719E308F8E7EFED1B1308F81CF105E31C0AFE04131401ECFA0F0F1316131D0EFCFC13E40208FFE30DE7E6FA18E9E6FDFC15F1ECF8110C1DF6E41BFBF40CF00DE6F2F51219F8E4EEE9010806FF14F709F6E6F104F5F6020CE6E4E509F111FFE4F2E20317E517FAEC151901FA110113FEF2F6F11702061C190807E819F900F1FE03040EE2091011EA161A"> : tensor<24x1x3x3xsi8>) : !torch.vtensor<[24,1,3,3],si8>
    %1 = torch.vtensor.literal(dense<[6, -8, 2, 14, 11, 12, 13, 18, -2, 13, 4, 0, 6, -5, -12, 19, -15, 9, -16, 5, -14, -20, 13, -13]> : tensor<24xsi8>) : !torch.vtensor<[24],si8>
    %int12 = torch.constant.int 12
    %float5.000000e-01 = torch.constant.float 5.000000e-01
    %2 = torch.aten.quantize_per_tensor %arg0, %float5.000000e-01, %int0, %int12 : !torch.vtensor<[1,24,8,8],f32>, !torch.float, !torch.int, !torch.int -> !torch.vtensor<[1,24,8,8],!torch.qint8>
    %3 = torch.aten.int_repr %2 : !torch.vtensor<[1,24,8,8],!torch.qint8> -> !torch.vtensor<[1,24,8,8],si8>
    %4 = torch.aten._make_per_tensor_quantized_tensor %1, %float2.500000e-01, %int0 : !torch.vtensor<[24],si8>, !torch.float, !torch.int -> !torch.vtensor<[24],!torch.qint8>
    %5 = torch.aten.dequantize.self %4 : !torch.vtensor<[24],!torch.qint8> -> !torch.vtensor<[24],f32>
    %6 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
    %7 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
    %8 = torch.aten._make_per_tensor_quantized_tensor %3, %float5.000000e-01, %int0 : !torch.vtensor<[1,24,8,8],si8>, !torch.float, !torch.int -> !torch.vtensor<[1,24,8,8],!torch.qint8>
    %9 = torch.aten._make_per_tensor_quantized_tensor %0, %float1.000000e00, %int0 : !torch.vtensor<[24,1,3,3],si8>, !torch.float, !torch.int -> !torch.vtensor<[24,1,3,3],!torch.qint8>
    %10 = torch.aten.quantize_per_tensor %5, %float5.000000e-01, %int0, %int14 : !torch.vtensor<[24],f32>, !torch.float, !torch.int, !torch.int -> !torch.vtensor<[24],!torch.qint32>
    %11 = torch.aten.int_repr %10 : !torch.vtensor<[24],!torch.qint32> -> !torch.vtensor<[24],si32>
    %12 = torch.aten.convolution %8, %9, %11, %6, %6, %6, %false, %7, %int24 : !torch.vtensor<[1,24,8,8],!torch.qint8>, !torch.vtensor<[24,1,3,3],!torch.qint8>, !torch.vtensor<[24],si32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !torch.vtensor<[1,24,8,8],si32>
    %13 = torch.aten._make_per_tensor_quantized_tensor %12, %float5.000000e-01, %int0 : !torch.vtensor<[1,24,8,8],si32>, !torch.float, !torch.int -> !torch.vtensor<[1,24,8,8],!torch.qint32>
    %14 = torch.aten.dequantize.tensor %13 : !torch.vtensor<[1,24,8,8],!torch.qint32> -> !torch.vtensor<[1,24,8,8],f32>
    return %14 : !torch.vtensor<[1,24,8,8],f32>
  }
}

