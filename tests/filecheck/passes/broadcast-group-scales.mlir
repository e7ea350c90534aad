// RUN: qopt-opt "%s" -p broadcast-group-scales | filecheck "%s"

#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#quarter = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>
#axis_2_from_end = #torch.quant<scale = dense<[[0.5], [0.25]]> : tensor<2x1xf32>, zero_point = 0 : si8>
#axis_3_from_end = #torch.quant<scale = dense<[[[0.5]], [[0.25]]]> : tensor<2x1x1xf32>, zero_point = 0 : si8>
!image = tensor<1x2x4xsi8>
!real_image = tensor<1x2x4xf32>
!kernel = tensor<2x2x1xsi8>

// CHECK-LABEL: @transposed_repeats_for_each_group(
// CHECK{LITERAL}: w_quant = #torch.quant<scale = dense<[[[0.5]], [[0.25]], [[0.5]], [[0.25]]]>
// CHECK-SAME: per_output = true
func.func @transposed_repeats_for_each_group(%x: !image, %w: !kernel) -> tensor<1x4x4xf32> {
  %y = torch.quantized.conv(%x, %w)
      {group = 2, transposed = true, x_quant = #half, w_quant = #axis_2_from_end} : tensor<1x4x4xf32>
  func.return %y : tensor<1x4x4xf32>
}

// CHECK-LABEL: @grouped_has_one_scale_an_output(
// CHECK{LITERAL}: w_quant = #torch.quant<scale = dense<[[[0.5]], [[0.25]]]> : tensor<2x1x1xf32>
// CHECK-SAME: per_output = true
func.func @grouped_has_one_scale_an_output(
    %x: tensor<1x6x4xsi8>, %w: tensor<2x3x1xsi8>) -> !real_image {
  %y = torch.quantized.conv(%x, %w)
      {group = 2, x_quant = #half, w_quant = #axis_3_from_end} : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @transposed_with_a_scale_for_each_input(
// CHECK{LITERAL}: w_quant = #torch.quant<scale = dense<[[[0.5]], [[0.5]], [[0.25]], [[0.25]]]>
func.func @transposed_with_a_scale_for_each_input(%x: !image, %w: !kernel) -> tensor<1x4x4xf32> {
  %y = torch.quantized.conv(%x, %w)
      {group = 2, transposed = true, x_quant = #half, w_quant = #axis_3_from_end} : tensor<1x4x4xf32>
  func.return %y : tensor<1x4x4xf32>
}

// Each input channel feeds two outputs, whose scales become 0.5 * 0.5 and 0.25 * 0.5.
// CHECK-LABEL: @depthwise_takes_the_input_scales(
// CHECK: x_quant = #torch.quant<scale = 1.0 : f32,
// CHECK-SAME{LITERAL}: w_quant = #torch.quant<scale = dense<[[[0.25]], [[0.25]], [[0.125]], [[0.125]]]>
func.func @depthwise_takes_the_input_scales(
    %x: !image, %w: tensor<4x1x1xsi8>) -> tensor<1x4x4xf32> {
  %y = torch.quantized.conv(%x, %w)
      {group = 2, x_quant = #axis_2_from_end, w_quant = #half} : tensor<1x4x4xf32>
  func.return %y : tensor<1x4x4xf32>
}

// CHECK-LABEL: @per_tensor_is_left(
// CHECK: w_quant = #torch.quant<scale = 0.25 : f32, zero_point = 0 : si8>} :
func.func @per_tensor_is_left(%x: !image, %w: !kernel) -> !real_image {
  %y = torch.quantized.conv(%x, %w) {x_quant = #half, w_quant = #quarter} : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @one_output_reads_two_input_scales(
// CHECK: torch.quantized.conv({{.*}}qopt.float = "a scale or zero point varies along an axis that is summed"
func.func @one_output_reads_two_input_scales(%x: !image, %w: !kernel) -> !real_image {
  %y = torch.quantized.conv(%x, %w) {x_quant = #axis_2_from_end, w_quant = #half} : !real_image
  func.return %y : !real_image
}

// CHECK-LABEL: @dynamic_channels(
// CHECK: torch.quantized.conv({{.*}}qopt.float = "the number of channels is known only at run time"
func.func @dynamic_channels(%x: !image, %w: tensor<?x1x1xsi8>) -> tensor<1x?x4xf32> {
  %y = torch.quantized.conv(%x, %w)
      {group = 2, x_quant = #axis_2_from_end, w_quant = #half} : tensor<1x?x4xf32>
  func.return %y : tensor<1x?x4xf32>
}
