builtin.module {
  func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"}) -> (tensor<?x5xf32> {qopt.name = "y"}) {
    %input_codes = qint.quantize(%x) {zero_point = 128 : ui8, scale = 0.02 : f32, formula = "reciprocal"} : tensor<?x3x16x16xui8> loc("input.quantize")
    %stem_w = onnx.Constant dense<"0x3B8CDD35FA44F80BC899DF4F5BD223CAD131A9784F999FF0C72C4CC7576CFD1AE394F8A851A5BDF58369E79D8EA794B6BE1370EE1BEB66A54953D7FBEB5D8288C3F5E4DE4057A931320571AA0C2FD2650C47D577EF17A8D17BB92F4CA450E1222948C8FCC55AC33281BE2516"> : tensor<4x3x3x3xsi8>
    %0 = onnx.Constant dense<128> : tensor<ui8> loc("stem")
    %1 = onnx.Constant dense<[[[2656]], [[-2129]], [[-1773]], [[-1681]]]> : tensor<4x1x1xsi32> loc("stem")
    %2 = qint.conv(%input_codes, %stem_w, %0, none, %1) {strides = [2, 2], pads = [1, 1, 1, 1], bits = 24, saturates = true} : tensor<?x4x8x8xsi32> loc("stem")
    %stem_codes = qint.rescale(%2) {rounding = "half_up", shift = dense<[[[23]], [[24]], [[23]], [[23]]]> : tensor<4x1x1xsi32>, multiplier = dense<[[[24117]], [[29360]], [[30409]], [[27263]]]> : tensor<4x1x1xsi32>} : tensor<?x4x8x8xui8> loc("stem")
    %conv1_w = onnx.Constant dense<"0xBC817F70AAAD6B55C103578F52B695C2F6430CDED8A54D7228049A911079662D5FF150A65A315D995E7061405F36A145965D8AF8DA4F9B9DEB33724085B6149DA26A10642F9D8F17E5AF14B5766DB52A1C42B5C8A946212B82D930FF24C0531887B0FEF34C5B2228541A1B9D8652761E4472A86F056EF7093745879A578CC5491B2C88724ECE2CFFEF49EF1CFE59E5E5"> : tensor<4x4x3x3xsi8>
    %3 = onnx.Constant dense<[[[-211]], [[2449]], [[-2573]], [[-1146]]]> : tensor<4x1x1xsi32> loc("conv1")
    %4 = qint.conv(%stem_codes, %conv1_w, none, none, %3) {pads = [1, 1, 1, 1], bits = 24, saturates = true} : tensor<?x4x8x8xsi32> loc("conv1")
    %conv1_codes = qint.rescale(%4) {rounding = "half_up", shift = 23 : si32, multiplier = dense<[[[30199]], [[30199]], [[31317]], [[20133]]]> : tensor<4x1x1xsi32>} : tensor<?x4x8x8xui8> loc("conv1")
    %conv2_w = onnx.Constant dense<"0x3018527A102596186EDD330360FE9D2D870A90D2A1B1DE7C0F1E0AAD73D7FF26C3BD4B65A60A352EDA2AA9AA6C6E5D5820A6F912CB07D7CF53E00EC34A21A8EEFD9A6EBA98A73E21BA0E14E5CD0C252131B8788FE17689B05CBECB34D47C9EA05BE7FD5B2C9637C0361D5154699B98EBE217590C2309047E177BF0B626C28BE7249ADBA65011A07CB9CB23B3581EC4CC"> : tensor<4x4x3x3xsi8>
    %5 = onnx.Constant dense<[[[1225]], [[848]], [[-2555]], [[-488]]]> : tensor<4x1x1xsi32> loc("conv2")
    %6 = qint.conv(%conv1_codes, %conv2_w, none, none, %5) {pads = [1, 1, 1, 1], bits = 24, saturates = true} : tensor<?x4x8x8xsi32> loc("conv2")
    %conv2_codes = qint.rescale(%6) {rounding = "half_up", zero_point = 131 : ui8, shift = dense<[[[25]], [[25]], [[23]], [[25]]]> : tensor<4x1x1xsi32>, multiplier = dense<[[[23685]], [[28423]], [[16580]], [[28423]]]> : tensor<4x1x1xsi32>} : tensor<?x4x8x8xui8> loc("conv2")
    %add_codes = qint.add(%conv2_codes, %stem_codes) {rounding = "half_up", shift = 15 : si32, a_zero_point = 131 : ui8, a_multiplier = 29319 : si32, b_multiplier = 27594 : si32} : tensor<?x4x8x8xui8> loc("add")
    %pool_codes = qint.average_pool(%add_codes) {shift = 29 : si32, multiplier = 2040109446, qopt.unverified = "npu: its average pool cannot change the scale or zero point, so the arithmetic is qopt's own"} : tensor<?x4x1x1xui8> loc("pool")
    %7 = onnx.Flatten(%pool_codes) : tensor<?x4xui8> loc("flatten")
    %8 = onnx.Constant dense<[[-122, -13, -62, 64, 14], [69, -69, -68, -64, 25], [30, -31, -120, -109, 44], [2, -74, -68, -51, 7]]> : tensor<4x5xsi8> loc("fc")
    %9 = onnx.Constant dense<[1951, -2067, 882, -1244, -2502]> : tensor<5xsi32> loc("fc")
    %10 = qint.matmul(%7, %8, none, none, %9) {bits = 24, saturates = true} : tensor<?x5xsi32> loc("fc")
    %fc_codes = qint.rescale(%10) {rounding = "half_up", zero_point = 200 : ui8, shift = dense<[24, 23, 23, 23, 23]> : tensor<5xsi32>, multiplier = dense<[25765, 18275, 25765, 26065, 16777]> : tensor<5xsi32>} : tensor<?x5xui8> loc("fc")
    %y = qint.dequantize(%fc_codes) {scale = 0.014 : f32, zero_point = 200 : ui8} : tensor<?x5xf32> loc("fc.dequantize")
    func.return %y : tensor<?x5xf32>
  }
}
