// A small residual network in QDQ form, with made-up weights and a dynamic batch: a stem, one block
// with a skip connection, a pool and a classifier. Weights have one scale for each output channel.

func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"})
    -> (tensor<?x5xf32> {qopt.name = "y"}) {
  %input_scale = onnx.Constant dense<0.02> : tensor<f32>
  %input_zero = onnx.Constant dense<128> : tensor<ui8>
  %input_codes = onnx.QuantizeLinear(%x, %input_scale, %input_zero) : tensor<?x3x16x16xui8> loc("input.quantize")
  %input_real = onnx.DequantizeLinear(%input_codes, %input_scale, %input_zero) : tensor<?x3x16x16xf32> loc("input.dequantize")

  %stem_w = onnx.Constant dense<"0x3B8CDD35FA44F80BC899DF4F5BD223CAD131A9784F999FF0C72C4CC7576CFD1AE394F8A851A5BDF58369E79D8EA794B6BE1370EE1BEB66A54953D7FBEB5D8288C3F5E4DE4057A931320571AA0C2FD2650C47D577EF17A8D17BB92F4CA450E1222948C8FCC55AC33281BE2516"> : tensor<4x3x3x3xsi8>
  %stem_w_scale = onnx.Constant dense<[0.0023, 0.0014, 0.0029, 0.0026]> : tensor<4xf32>
  %stem_weight = onnx.DequantizeLinear(%stem_w, %stem_w_scale) {axis = 0} : tensor<4x3x3x3xf32>
  %stem_b = onnx.Constant dense<[2656, -2129, -1773, -1681]> : tensor<4xsi32>
  %stem_b_scale = onnx.Constant dense<[4.6e-05, 2.7999999e-05, 5.7999998e-05, 5.2e-05]> : tensor<4xf32>
  %stem_bias = onnx.DequantizeLinear(%stem_b, %stem_b_scale) {axis = 0} : tensor<4xf32>
  %stem = onnx.Conv(%input_real, %stem_weight, %stem_bias) {strides = [2, 2], pads = [1, 1, 1, 1]} : tensor<?x4x8x8xf32> loc("stem")
  %stem_relu = onnx.Relu(%stem) : tensor<?x4x8x8xf32> loc("stem.relu")
  %stem_scale = onnx.Constant dense<0.016> : tensor<f32>
  %stem_zero = onnx.Constant dense<0> : tensor<ui8>
  %stem_codes = onnx.QuantizeLinear(%stem_relu, %stem_scale, %stem_zero) : tensor<?x4x8x8xui8> loc("stem.quantize")
  %stem_real = onnx.DequantizeLinear(%stem_codes, %stem_scale, %stem_zero) : tensor<?x4x8x8xf32> loc("stem.dequantize")

  %conv1_w = onnx.Constant dense<"0xBC817F70AAAD6B55C103578F52B695C2F6430CDED8A54D7228049A911079662D5FF150A65A315D995E7061405F36A145965D8AF8DA4F9B9DEB33724085B6149DA26A10642F9D8F17E5AF14B5766DB52A1C42B5C8A946212B82D930FF24C0531887B0FEF34C5B2228541A1B9D8652761E4472A86F056EF7093745879A578CC5491B2C88724ECE2CFFEF49EF1CFE59E5E5"> : tensor<4x4x3x3xsi8>
  %conv1_w_scale = onnx.Constant dense<[0.0027, 0.0027, 0.0028, 0.0018]> : tensor<4xf32>
  %conv1_weight = onnx.DequantizeLinear(%conv1_w, %conv1_w_scale) {axis = 0} : tensor<4x4x3x3xf32>
  %conv1_b = onnx.Constant dense<[-211, 2449, -2573, -1146]> : tensor<4xsi32>
  %conv1_b_scale = onnx.Constant dense<[4.32e-05, 4.32e-05, 4.48e-05, 2.8800001e-05]> : tensor<4xf32>
  %conv1_bias = onnx.DequantizeLinear(%conv1_b, %conv1_b_scale) {axis = 0} : tensor<4xf32>
  %conv1 = onnx.Conv(%stem_real, %conv1_weight, %conv1_bias) {pads = [1, 1, 1, 1]} : tensor<?x4x8x8xf32> loc("conv1")
  %conv1_relu = onnx.Relu(%conv1) : tensor<?x4x8x8xf32> loc("conv1.relu")
  %conv1_scale = onnx.Constant dense<0.012> : tensor<f32>
  %conv1_zero = onnx.Constant dense<0> : tensor<ui8>
  %conv1_codes = onnx.QuantizeLinear(%conv1_relu, %conv1_scale, %conv1_zero) : tensor<?x4x8x8xui8> loc("conv1.quantize")
  %conv1_real = onnx.DequantizeLinear(%conv1_codes, %conv1_scale, %conv1_zero) : tensor<?x4x8x8xf32> loc("conv1.dequantize")

  %conv2_w = onnx.Constant dense<"0x3018527A102596186EDD330360FE9D2D870A90D2A1B1DE7C0F1E0AAD73D7FF26C3BD4B65A60A352EDA2AA9AA6C6E5D5820A6F912CB07D7CF53E00EC34A21A8EEFD9A6EBA98A73E21BA0E14E5CD0C252131B8788FE17689B05CBECB34D47C9EA05BE7FD5B2C9637C0361D5154699B98EBE217590C2309047E177BF0B626C28BE7249ADBA65011A07CB9CB23B3581EC4CC"> : tensor<4x4x3x3xsi8>
  %conv2_w_scale = onnx.Constant dense<[0.001, 0.0012, 0.0028, 0.0012]> : tensor<4xf32>
  %conv2_weight = onnx.DequantizeLinear(%conv2_w, %conv2_w_scale) {axis = 0} : tensor<4x4x3x3xf32>
  %conv2_b = onnx.Constant dense<[1225, 848, -2555, -488]> : tensor<4xsi32>
  %conv2_b_scale = onnx.Constant dense<[1.2e-05, 1.44000005e-05, 3.3599998e-05, 1.44000005e-05]> : tensor<4xf32>
  %conv2_bias = onnx.DequantizeLinear(%conv2_b, %conv2_b_scale) {axis = 0} : tensor<4xf32>
  %conv2 = onnx.Conv(%conv1_real, %conv2_weight, %conv2_bias) {pads = [1, 1, 1, 1]} : tensor<?x4x8x8xf32> loc("conv2")
  %conv2_scale = onnx.Constant dense<0.017> : tensor<f32>
  %conv2_zero = onnx.Constant dense<131> : tensor<ui8>
  %conv2_codes = onnx.QuantizeLinear(%conv2, %conv2_scale, %conv2_zero) : tensor<?x4x8x8xui8> loc("conv2.quantize")
  %conv2_real = onnx.DequantizeLinear(%conv2_codes, %conv2_scale, %conv2_zero) : tensor<?x4x8x8xf32> loc("conv2.dequantize")

  %add = onnx.Add(%conv2_real, %stem_real) : tensor<?x4x8x8xf32> loc("add")
  %add_relu = onnx.Relu(%add) : tensor<?x4x8x8xf32> loc("add.relu")
  %add_scale = onnx.Constant dense<0.019> : tensor<f32>
  %add_zero = onnx.Constant dense<0> : tensor<ui8>
  %add_codes = onnx.QuantizeLinear(%add_relu, %add_scale, %add_zero) : tensor<?x4x8x8xui8> loc("add.quantize")
  %add_real = onnx.DequantizeLinear(%add_codes, %add_scale, %add_zero) : tensor<?x4x8x8xf32> loc("add.dequantize")

  %pool = onnx.GlobalAveragePool(%add_real) : tensor<?x4x1x1xf32> loc("pool")
  %pool_scale = onnx.Constant dense<0.005> : tensor<f32>
  %pool_zero = onnx.Constant dense<0> : tensor<ui8>
  %pool_codes = onnx.QuantizeLinear(%pool, %pool_scale, %pool_zero) : tensor<?x4x1x1xui8> loc("pool.quantize")
  %pool_real = onnx.DequantizeLinear(%pool_codes, %pool_scale, %pool_zero) : tensor<?x4x1x1xf32> loc("pool.dequantize")
  %flat = onnx.Constant dense<[-1, 4]> : tensor<2xsi64>
  %features = onnx.Reshape(%pool_real, %flat) : tensor<?x4xf32> loc("flatten")

  %fc_w = onnx.Constant dense<[
    [-122, 69, 30, 2],
    [-13, -69, -31, -74],
    [-62, -68, -120, -68],
    [64, -64, -109, -51],
    [14, 25, 44, 7]
  ]> : tensor<5x4xsi8>
  %fc_w_scale = onnx.Constant dense<[0.0043, 0.0061, 0.0086, 0.0087, 0.0056]> : tensor<5xf32>
  %fc_weight = onnx.DequantizeLinear(%fc_w, %fc_w_scale) {axis = 0} : tensor<5x4xf32>
  %fc_b = onnx.Constant dense<[1951, -2067, 882, -1244, -2502]> : tensor<5xsi32>
  %fc_b_scale = onnx.Constant dense<[2.15e-05, 3.05e-05, 4.3e-05, 4.35e-05, 2.7999999e-05]> : tensor<5xf32>
  %fc_bias = onnx.DequantizeLinear(%fc_b, %fc_b_scale) {axis = 0} : tensor<5xf32>
  %fc = onnx.Gemm(%features, %fc_weight, %fc_bias) {transB = true} : tensor<?x5xf32> loc("fc")
  %fc_scale = onnx.Constant dense<0.014> : tensor<f32>
  %fc_zero = onnx.Constant dense<200> : tensor<ui8>
  %fc_codes = onnx.QuantizeLinear(%fc, %fc_scale, %fc_zero) : tensor<?x5xui8> loc("fc.quantize")
  %y = onnx.DequantizeLinear(%fc_codes, %fc_scale, %fc_zero) : tensor<?x5xf32> loc("fc.dequantize")
  func.return %y : tensor<?x5xf32>
}
