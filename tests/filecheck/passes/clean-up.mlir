// RUN: qopt-opt "%s" -p clean-up | filecheck "%s"

// CHECK-LABEL: @moves_that_change_nothing(
// CHECK-NEXT: func.return %x
func.func @moves_that_change_nothing(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %a = onnx.Identity(%x) : tensor<?x3xf32>
  %b = onnx.Transpose(%a) {perm = [0, 1]} : tensor<?x3xf32>
  %c = onnx.Flatten(%b) : tensor<?x3xf32>
  func.return %c : tensor<?x3xf32>
}

// CHECK-LABEL: @the_same_type_can_be_another_tensor(
// CHECK-NEXT: onnx.Transpose
// CHECK-NEXT: onnx.Flatten
func.func @the_same_type_can_be_another_tensor(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %a = onnx.Transpose(%x) : tensor<?x?xf32>
  %b = onnx.Flatten(%a) {axis = 0} : tensor<?x?xf32>
  func.return %b : tensor<?x?xf32>
}

// CHECK-LABEL: @equal_and_unused_ops(
// CHECK-NEXT: %a = onnx.Relu(%x)
// CHECK-NEXT: onnx.Add(%a, %a)
func.func @equal_and_unused_ops(%x: tensor<2xf32>) -> tensor<2xf32> {
  %unused = onnx.Mul(%x, %x) : tensor<2xf32>
  %a = onnx.Relu(%x) : tensor<2xf32>
  %b = onnx.Relu(%x) : tensor<2xf32>
  %y = onnx.Add(%a, %b) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @constants_fold(
// CHECK-NEXT: onnx.Constant dense<[0, 2]>
// CHECK-NEXT: func.return
func.func @constants_fold() -> tensor<2xsi8> {
  %c = onnx.Constant dense<[-1, 2]> : tensor<2xsi8>
  %y = onnx.Relu(%c) : tensor<2xsi8>
  func.return %y : tensor<2xsi8>
}

// CHECK-LABEL: @borrowed_ops_are_not_merged(
// CHECK: onnx.Sub(%a, %b)
func.func @borrowed_ops_are_not_merged(%c: tensor<2xf32>) -> tensor<2xf32> {
  %a = onnx.Borrowed(%c) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  %b = onnx.Borrowed(%c) {op_type = "RandomUniformLike", opset = 21} : tensor<2xf32>
  %y = onnx.Sub(%a, %b) : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
