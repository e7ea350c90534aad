// RUN: qopt-opt "%s" -p cse | filecheck "%s"

// CHECK-LABEL: @equal_ops(
// CHECK-NEXT: %a = onnx.Relu(%x) : tensor<2xf32> loc("first")
// CHECK-NEXT: onnx.Add(%a, %a) : tensor<2xf32> loc("sum")
func.func @equal_ops(%x: tensor<2xf32>) -> tensor<2xf32> {
  %a = onnx.Relu(%x) : tensor<2xf32> loc("first")
  %b = onnx.Relu(%x) : tensor<2xf32> loc("second")
  %y = onnx.Add(%a, %b) : tensor<2xf32> loc("sum")
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @the_only_name_stays(
// CHECK-NEXT: %a = onnx.Relu(%x) : tensor<2xf32> loc("named")
// CHECK-NEXT: func.return %a, %a
func.func @the_only_name_stays(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %a = onnx.Relu(%x) : tensor<2xf32>
  %b = onnx.Relu(%x) : tensor<2xf32> loc("named")
  func.return %a, %b : tensor<2xf32>, tensor<2xf32>
}

// CHECK-LABEL: @zeros_of_two_signs(
// CHECK: func.return %a, %b
func.func @zeros_of_two_signs() -> (tensor<f32>, tensor<f32>) {
  %a = onnx.Constant dense<0.0> : tensor<f32>
  %b = onnx.Constant dense<-0.0> : tensor<f32>
  func.return %a, %b : tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @random_ops(
// CHECK: onnx.Sub(%a, %b)
func.func @random_ops(%x: tensor<2xf32>) -> tensor<2xf32> {
  %a = onnx.Borrowed(%x) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  %b = onnx.Borrowed(%x) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  %y = onnx.Sub(%a, %b) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @branches_merge_only_if_their_types_agree(
// CHECK: onnx.Concat(%p, %p, %s)
func.func @branches_merge_only_if_their_types_agree(%c: tensor<i1>, %x: tensor<2xf32>) -> tensor<6xf32> {
  %p = onnx.If(%c, %x) ({
  ^bb0(%a: tensor<2xf32>):
    %n = onnx.Cast(%a) : tensor<2xf16>
    %r = onnx.Cast(%n) : tensor<2xf32>
    onnx.Yield %r : tensor<2xf32>
  }, {
  ^bb0(%b: tensor<2xf32>):
    onnx.Yield %b : tensor<2xf32>
  }) : tensor<2xf32>
  %q = onnx.If(%c, %x) ({
  ^bb0(%a: tensor<2xf32>):
    %n = onnx.Cast(%a) : tensor<2xf16>
    %r = onnx.Cast(%n) : tensor<2xf32>
    onnx.Yield %r : tensor<2xf32>
  }, {
  ^bb0(%b: tensor<2xf32>):
    onnx.Yield %b : tensor<2xf32>
  }) : tensor<2xf32>
  %s = onnx.If(%c, %x) ({
  ^bb0(%a: tensor<2xf32>):
    %n = onnx.Cast(%a) : tensor<2xsi8>
    %r = onnx.Cast(%n) : tensor<2xf32>
    onnx.Yield %r : tensor<2xf32>
  }, {
  ^bb0(%b: tensor<2xf32>):
    onnx.Yield %b : tensor<2xf32>
  }) : tensor<2xf32>
  %y = onnx.Concat(%p, %q, %s) {axis = 0} : tensor<6xf32>
  func.return %y : tensor<6xf32>
}

// CHECK-LABEL: @random_branches(
// CHECK: onnx.Sub(%p, %q)
func.func @random_branches(%c: tensor<i1>, %x: tensor<2xf32>) -> tensor<2xf32> {
  %p = onnx.If(%c, %x) ({
  ^bb0(%a: tensor<2xf32>):
    %r = onnx.Borrowed(%a) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
    onnx.Yield %r : tensor<2xf32>
  }, {
  ^bb0(%b: tensor<2xf32>):
    onnx.Yield %b : tensor<2xf32>
  }) : tensor<2xf32>
  %q = onnx.If(%c, %x) ({
  ^bb0(%a: tensor<2xf32>):
    %r = onnx.Borrowed(%a) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
    onnx.Yield %r : tensor<2xf32>
  }, {
  ^bb0(%b: tensor<2xf32>):
    onnx.Yield %b : tensor<2xf32>
  }) : tensor<2xf32>
  %y = onnx.Sub(%p, %q) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
