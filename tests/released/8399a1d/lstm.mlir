builtin.module {
  func.func @main(%t0: tensor<1x3x5xsi8> {qopt.name = "t0"}) -> (tensor<1x3x4xsi8> {qopt.name = "t20"}) {
    %0 = onnx.Constant dense<[-10084, 8955, -19874, 22294, 23209, 6017, 2704, 12687, 6924, -12534, -22469, 25120, -19464, 11735, -14775, 16930]> : tensor<16xsi32> loc("t20")
    %1 = onnx.Constant dense<[[-87, -127, 56, -12, 89, 75, 54, 67, 57, 104, 40, -6, 76, -24, 26, 100], [101, -7, -62, 86, -23, 81, -76, 70, 9, 81, 114, -98, 81, -94, 118, 126], [-47, 11, -38, -8, 73, 41, 91, -122, 9, -55, 120, 77, -8, 67, -88, 50], [91, -8, -21, 61, -72, -115, -93, -63, 15, 96, 113, 82, -101, -34, -66, 126], [73, -100, -51, 109, 120, 71, -26, 114, 58, -71, 76, 62, 105, 97, 119, -110]]> : tensor<5x16xsi8> loc("t20")
    %2 = tflite.lstm_product(%t0, %1, %0) {y_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.011 : f32, zero_point = 9 : si8>, w_quant = #torch.quant<scale = dense<[0.0030032978, 0.0030032978, 0.0030032978, 0.0030032978, 0.0057870117, 0.0057870117, 0.0057870117, 0.0057870117, 0.0027572815, 0.0027572815, 0.0027572815, 0.0027572815, 0.0027171657, 0.0027171657, 0.0027171657, 0.0027171657]> : tensor<16xf32>, zero_point = 0 : si8>} : tensor<1x3x16xsi16> loc("t20")
    %3 = onnx.Constant dense<-4> : tensor<1x4xsi8> loc("t20")
    %4 = onnx.Constant dense<0> : tensor<1x4xsi16> loc("t20")
    %5, %6, %t20 = onnx.Scan(%3, %4, %2) ({
    ^bb0(%7: tensor<1x4xsi8>, %8: tensor<1x4xsi16>, %9: tensor<1x16xsi16>):
      %10 = onnx.Constant dense<[[-72, 48, -19, -50, 16, -127, 34, 38, 18, 119, 117, 121, 78, -77, 46, 62], [-62, 43, 108, -111, -93, -21, -84, 106, 115, 102, -13, 30, -74, -108, -48, -107], [15, 46, 121, 92, -40, -63, 106, -106, -37, 47, 116, -46, -118, -23, -8, 48], [-80, 114, 97, 111, 26, -45, 71, 58, -107, 0, 48, -16, -79, 48, 49, 95]]> : tensor<4x16xsi8> loc("t20")
      %11 = tflite.lstm_product(%7, %10, none, %9) {y_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.0073 : f32, zero_point = -4 : si8>, w_quant = #torch.quant<scale = dense<[0.003399557, 0.003399557, 0.003399557, 0.003399557, 0.002922165, 0.002922165, 0.002922165, 0.002922165, 0.004681783, 0.004681783, 0.004681783, 0.004681783, 0.0024603175, 0.0024603175, 0.0024603175, 0.0024603175]> : tensor<16xf32>, zero_point = 0 : si8>} : tensor<1x16xsi16> loc("t20")
      %12 = onnx.Constant dense<4> : tensor<4xsi64> loc("t20")
      %13, %14, %15, %16 = onnx.Split(%11, %12) {axis = 1} : tensor<1x4xsi16>, tensor<1x4xsi16>, tensor<1x4xsi16>, tensor<1x4xsi16> loc("t20")
      %17 = tflite.lstm_activation(%13) {y_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, function = "sigmoid"} : tensor<1x4xsi16> loc("t20")
      %18 = tflite.lstm_activation(%14) {y_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, function = "sigmoid"} : tensor<1x4xsi16> loc("t20")
      %19 = tflite.lstm_activation(%16) {y_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, function = "sigmoid"} : tensor<1x4xsi16> loc("t20")
      %20 = tflite.lstm_mul(%18, %8) {y_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, a_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, b_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>} : tensor<1x4xsi16> loc("t20")
      %21 = tflite.lstm_activation(%15) {y_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>} : tensor<1x4xsi16> loc("t20")
      %22 = tflite.lstm_mul(%17, %21) {y_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>, a_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, b_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>} : tensor<1x4xsi16> loc("t20")
      %23 = qint.add(%20, %22) : tensor<1x4xsi16> loc("t20")
      %24 = tflite.lstm_activation(%23) {y_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, x_quant = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>} : tensor<1x4xsi16> loc("t20")
      %25 = tflite.lstm_mul(%19, %24) {y_quant = #torch.quant<scale = 0.0073 : f32, zero_point = -4 : si8>, a_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>, b_quant = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>} : tensor<1x4xsi8> loc("t20")
      onnx.Yield %25, %23, %25 : tensor<1x4xsi8>, tensor<1x4xsi16>, tensor<1x4xsi8>
    }) {carried = 2, num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], qopt.state = unit} : tensor<1x4xsi8>, tensor<1x4xsi16>, tensor<1x3x4xsi8> loc("t20")
    func.return %t20 : tensor<1x3x4xsi8>
  }
}
