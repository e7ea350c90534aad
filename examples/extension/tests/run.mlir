// RUN: qopt run "%s" --input 2xf32=2,3 2xf32=4,5 2xf32=1,-20 --expect 2xf32=9,-5
// RUN: qopt run "%s" --input 2xf32=2,3 2xf32=4,5 2xf32=1,-20 --expect 2xf32=9,-5 --target integer

func.func @main(%a: tensor<2xf32>, %b: tensor<2xf32>, %c: tensor<2xf32>) -> tensor<2xf32> {
  %y = npu.mul_add(%a, %b, %c) : tensor<2xf32> loc("layer")
  func.return %y : tensor<2xf32>
}
