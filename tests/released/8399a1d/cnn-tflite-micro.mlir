builtin.module {
  func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"}) -> (tensor<?x5xf32> {qopt.name = "y"}) {
    %input_codes = qint.quantize(%x) {rounding = "half_away", zero_point = 128 : ui8, scale = 0.02 : f32} : tensor<?x3x16x16xui8> loc("input.quantize")
    %stem_w = onnx.Constant dense<"0x3B8CDD35FA44F80BC899DF4F5BD223CAD131A9784F999FF0C72C4CC7576CFD1AE394F8A851A5BDF58369E79D8EA794B6BE1370EE1BEB66A54953D7FBEB5D8288C3F5E4DE4057A931320571AA0C2FD2650C47D577EF17A8D17BB92F4CA450E1222948C8FCC55AC33281BE2516"> : tensor<4x3x3x3xsi8>
    %0 = onnx.Constant dense<128> : tensor<ui8> loc("stem")
    %1 = onnx.Constant dense<[[[2656]], [[-2129]], [[-1773]], [[-1681]]]> : tensor<4x1x1xsi32> loc("stem")
    %2 = qint.conv(%input_codes, %stem_w, %0, none, %1) {strides = [2, 2], pads = [1, 1, 1, 1]} : tensor<?x4x8x8xsi32> loc("stem")
    %stem_codes = qint.rescale(%2) {rounding = "half_away", shift = dense<[[[39]], [[40]], [[39]], [[39]]]> : tensor<4x1x1xsi32>, multiplier = dense<[[[1580547890]], [[1924145146]], [[1992864661]], [[1786706275]]]> : tensor<4x1x1xsi32>, double_rounding = true, qopt.unverified = "tflite-micro: it has no kernel that mixes signed and unsigned codes"} : tensor<?x4x8x8xui8> loc("stem")
    %conv1_w = onnx.Constant dense<"0xBC817F70AAAD6B55C103578F52B695C2F6430CDED8A54D7228049A911079662D5FF150A65A315D995E7061405F36A145965D8AF8DA4F9B9DEB33724085B6149DA26A10642F9D8F17E5AF14B5766DB52A1C42B5C8A946212B82D930FF24C0531887B0FEF34C5B2228541A1B9D8652761E4472A86F056EF7093745879A578CC5491B2C88724ECE2CFFEF49EF1CFE59E5E5"> : tensor<4x4x3x3xsi8>
    %3 = onnx.Constant dense<[[[-211]], [[2449]], [[-2573]], [[-1146]]]> : tensor<4x1x1xsi32> loc("conv1")
    %4 = qint.conv(%stem_codes, %conv1_w, none, none, %3) {pads = [1, 1, 1, 1]} : tensor<?x4x8x8xsi32> loc("conv1")
    %conv1_codes = qint.rescale(%4) {rounding = "half_away", shift = 39 : si32, multiplier = dense<[[[1979121058]], [[1979121058]], [[2052421712]], [[1319413982]]]> : tensor<4x1x1xsi32>, double_rounding = true, qopt.unverified = "tflite-micro: it has no kernel that mixes signed and unsigned codes"} : tensor<?x4x8x8xui8> loc("conv1")
    %conv2_w = onnx.Constant dense<"0x3018527A102596186EDD330360FE9D2D870A90D2A1B1DE7C0F1E0AAD73D7FF26C3BD4B65A60A352EDA2AA9AA6C6E5D5820A6F912CB07D7CF53E00EC34A21A8EEFD9A6EBA98A73E21BA0E14E5CD0C252131B8788FE17689B05CBECB34D47C9EA05BE7FD5B2C9637C0361D5154699B98EBE217590C2309047E177BF0B626C28BE7249ADBA65011A07CB9CB23B3581EC4CC"> : tensor<4x4x3x3xsi8>
    %5 = onnx.Constant dense<[[[1225]], [[848]], [[-2555]], [[-488]]]> : tensor<4x1x1xsi32> loc("conv2")
    %6 = qint.conv(%conv1_codes, %conv2_w, none, none, %5) {pads = [1, 1, 1, 1]} : tensor<?x4x8x8xsi32> loc("conv2")
    %conv2_codes = qint.rescale(%6) {rounding = "half_away", zero_point = 131 : ui8, shift = dense<[[[41]], [[41]], [[39]], [[41]]]> : tensor<4x1x1xsi32>, multiplier = dense<[[[1552251713]], [[1862702055]], [[1086576109]], [[1862702055]]]> : tensor<4x1x1xsi32>, double_rounding = true, qopt.unverified = "tflite-micro: it has no kernel that mixes signed and unsigned codes"} : tensor<?x4x8x8xui8> loc("conv2")
    %7 = qint.rescale(%conv2_codes) {x_zero_point = 131 : ui8, multiplier = 1048576 : si32} : tensor<?x4x8x8xsi32> loc("add")
    %8 = qint.rescale(%7) {rounding = "half_away", shift = 31 : si32, multiplier = 1073741824 : si32, double_rounding = true} : tensor<?x4x8x8xsi32> loc("add")
    %9 = qint.rescale(%stem_codes) {multiplier = 1048576 : si32} : tensor<?x4x8x8xsi32> loc("add")
    %10 = qint.rescale(%9) {rounding = "half_away", shift = 32 : si32, multiplier = 2021161067 : si32, double_rounding = true} : tensor<?x4x8x8xsi32> loc("add")
    %11 = qint.add(%8, %10) : tensor<?x4x8x8xsi32> loc("add")
    %add_codes = qint.rescale(%11) {rounding = "half_away", shift = 50 : si32, multiplier = 1921432904 : si32, double_rounding = true} : tensor<?x4x8x8xui8> loc("add")
    %pool_codes = qint.average_pool(%add_codes) {shift = 29 : si32, multiplier = 2040109446, qopt.unverified = "tflite-micro: its average pool cannot change the scale or zero point, so the arithmetic is qopt's own"} : tensor<?x4x1x1xui8> loc("pool")
    %12 = onnx.Flatten(%pool_codes) : tensor<?x4xui8> loc("flatten")
    %13 = onnx.Constant dense<[[-122, -13, -62, 64, 14], [69, -69, -68, -64, 25], [30, -31, -120, -109, 44], [2, -74, -68, -51, 7]]> : tensor<4x5xsi8> loc("fc")
    %14 = onnx.Constant dense<[1951, -2067, 882, -1244, -2502]> : tensor<5xsi32> loc("fc")
    %15 = qint.matmul(%12, %13, none, none, %14) : tensor<?x5xsi32> loc("fc")
    %fc_codes = qint.rescale(%15) {rounding = "half_away", zero_point = 200 : ui8, shift = dense<[40, 39, 39, 39, 39]> : tensor<5xsi32>, multiplier = dense<[1688535682, 1197682222, 1688535682, 1708169783, 1099511530]> : tensor<5xsi32>, double_rounding = true, qopt.unverified = "tflite-micro: it has no kernel that mixes signed and unsigned codes"} : tensor<?x5xui8> loc("fc")
    %y = qint.dequantize(%fc_codes) {scale = 0.014 : f32, zero_point = 200 : ui8} : tensor<?x5xf32> loc("fc.dequantize")
    func.return %y : tensor<?x5xf32>
  }
}
