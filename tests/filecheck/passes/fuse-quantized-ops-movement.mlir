// RUN: qopt-opt "%s" -p fuse-quantized-ops | filecheck "%s"

#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#quarter = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>
#shifted = #torch.quant<scale = 0.5 : f32, zero_point = 10 : si8>
#negative = #torch.quant<scale = -0.5 : f32, zero_point = 0 : si8>
#last_axis = #torch.quant<scale = dense<[0.5, 0.25]> : tensor<2xf32>, zero_point = 0 : si8>
#axis_2_from_end = #torch.quant<scale = dense<[[0.5], [0.25]]> : tensor<2x1xf32>, zero_point = 0 : si8>
!image = tensor<1x2x4xsi8>
!real_image = tensor<1x2x4xf32>
!matrix = tensor<2x2xsi8>
!real_matrix = tensor<2x2xf32>

// CHECK-LABEL: @scales_follow_a_transpose(
// CHECK-NEXT: onnx.Transpose(%w) : tensor<2x2xsi8>
// CHECK-NEXT{LITERAL}: scale = dense<[[0.5], [0.25]]>
func.func @scales_follow_a_transpose(%w: !matrix) -> !real_matrix {
  %w_real = torch.dequantize(%w) {quant = #last_axis} : !real_matrix
  %y = onnx.Transpose(%w_real) : !real_matrix
  func.return %y : !real_matrix
}

// CHECK-LABEL: @scales_follow_a_reshape(
// CHECK-NEXT: onnx.Flatten(%x) : tensor<?x4xsi8>
// CHECK-NEXT: scale = dense<[0.5, 0.5, 0.25, 0.25]>
func.func @scales_follow_a_reshape(%x: tensor<?x2x2xsi8>) -> tensor<?x4xf32> {
  %x_real = torch.dequantize(%x) {quant = #axis_2_from_end} : tensor<?x2x2xf32>
  %y = onnx.Flatten(%x_real) : tensor<?x4xf32>
  func.return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @padding_is_the_zero_point(
// CHECK: %[[FILL:.*]] = onnx.Constant dense<10> : tensor<si8>
// CHECK-NEXT: onnx.Pad(%x, %pads, %[[FILL]]) : tensor<2x3xsi8>
// CHECK-NEXT: torch.dequantize
func.func @padding_is_the_zero_point(%x: !matrix) -> tensor<2x3xf32> {
  %pads = onnx.Constant dense<[0, 0, 0, 1]> : tensor<4xsi64>
  %x_real = torch.dequantize(%x) {quant = #shifted} : !real_matrix
  %y = onnx.Pad(%x_real, %pads) : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @max_pool_and_concat_on_one_grid(
// CHECK-NEXT: %[[POOL:.*]] = onnx.MaxPool(%x)
// CHECK-NEXT: onnx.Concat(%x, %[[POOL]])
// CHECK-NEXT: func.return
func.func @max_pool_and_concat_on_one_grid(%x: !image) -> tensor<1x2x7xsi8> {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_image
  %pool = onnx.MaxPool(%x_real) {kernel_shape = [2]} : tensor<1x2x3xf32>
  %joined = onnx.Concat(%x_real, %pool) {axis = 2} : tensor<1x2x7xf32>
  %y = torch.quantize(%joined) {quant = #half} : tensor<1x2x7xsi8>
  func.return %y : tensor<1x2x7xsi8>
}

// CHECK-LABEL: @a_quantize_climbs_a_concat_of_two_grids(
// CHECK-NEXT: %[[W:.*]] = torch.quantized.requantize(%w)
// CHECK-NEXT: onnx.Concat(%x, %[[W]])
// CHECK-NEXT: func.return
func.func @a_quantize_climbs_a_concat_of_two_grids(%x: !matrix, %w: !matrix) -> tensor<4x2xsi8> {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %w_real = torch.dequantize(%w) {quant = #quarter} : !real_matrix
  %joined = onnx.Concat(%x_real, %w_real) {axis = 0} : tensor<4x2xf32>
  %y = torch.quantize(%joined) {quant = #half} : tensor<4x2xsi8>
  func.return %y : tensor<4x2xsi8>
}

// CHECK-LABEL: @a_quantize_climbs_a_relu_and_a_transpose(
// CHECK-NEXT: torch.quantized.add(%x, %x) {y_quant = {{.*}}limits = [10, 127]>
// CHECK-NEXT: onnx.Transpose({{.*}} : tensor<2x2xsi8>
// CHECK-NEXT: func.return
func.func @a_quantize_climbs_a_relu_and_a_transpose(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %sum = onnx.Add(%x_real, %x_real) : !real_matrix
  %turned = onnx.Transpose(%sum) : !real_matrix
  %relu = onnx.Relu(%turned) : !real_matrix
  %y = torch.quantize(%relu) {quant = #shifted} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @a_lone_relu(
// CHECK-NEXT: torch.quantized.requantize(%x) {min = 0.0, y_quant = #torch.quant<scale = 0.25
// CHECK-NEXT: func.return
func.func @a_lone_relu(%x: !matrix) -> !matrix {
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %relu = onnx.Relu(%x_real) : !real_matrix
  %y = torch.quantize(%relu) {quant = #quarter} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @a_quantize_of_floats_is_an_edge(
// CHECK-NEXT: onnx.Transpose(%x) : tensor<2x2xf32>
// CHECK-NEXT: torch.quantize(%turned)
func.func @a_quantize_of_floats_is_an_edge(%x: !real_matrix) -> !matrix {
  %turned = onnx.Transpose(%x) : !real_matrix
  %y = torch.quantize(%turned) {quant = #half} : !matrix
  func.return %y : !matrix
}

// CHECK-LABEL: @fill_between_codes(
// CHECK: onnx.Pad({{.*}}qopt.float = "no one code stands for the fill value 0.25"
func.func @fill_between_codes(%x: !matrix) -> tensor<2x3xf32> {
  %pads = onnx.Constant dense<[0, 0, 0, 1]> : tensor<4xsi64>
  %fill = onnx.Constant dense<0.25> : tensor<f32>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %y = onnx.Pad(%x_real, %pads, %fill) : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @run_time_fill(
// CHECK: onnx.Pad({{.*}}qopt.float = "the fill value is known only at run time"
func.func @run_time_fill(%x: !matrix, %fill: tensor<f32>) -> tensor<2x3xf32> {
  %pads = onnx.Constant dense<[0, 0, 0, 1]> : tensor<4xsi64>
  %x_real = torch.dequantize(%x) {quant = #half} : !real_matrix
  %y = onnx.Pad(%x_real, %pads, %fill) : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @padded_channels(
// CHECK: onnx.Pad({{.*}}qopt.float = "it moves elements between channels that have different parameters"
func.func @padded_channels(%w: !matrix) -> tensor<2x3xf32> {
  %pads = onnx.Constant dense<[0, 0, 0, 1]> : tensor<4xsi64>
  %w_real = torch.dequantize(%w) {quant = #last_axis} : !real_matrix
  %y = onnx.Pad(%w_real, %pads) : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @channels_merge_with_a_dynamic_axis(
// CHECK: onnx.Flatten({{.*}}qopt.float = "per-channel parameters cannot follow this change of shape"
func.func @channels_merge_with_a_dynamic_axis(%w: tensor<?x2xsi8>) -> tensor<1x?xf32> {
  %w_real = torch.dequantize(%w) {quant = #last_axis} : tensor<?x2xf32>
  %y = onnx.Flatten(%w_real) {axis = 0} : tensor<1x?xf32>
  func.return %y : tensor<1x?xf32>
}

// CHECK-LABEL: @negative_scale(
// CHECK: onnx.GlobalMaxPool({{.*}}qopt.float = "a scale is not positive, so the largest code is not the largest value"
func.func @negative_scale(%x: !image) -> tensor<1x2x1xf32> {
  %x_real = torch.dequantize(%x) {quant = #negative} : !real_image
  %y = onnx.GlobalMaxPool(%x_real) : tensor<1x2x1xf32>
  func.return %y : tensor<1x2x1xf32>
}
