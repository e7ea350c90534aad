"builtin.module"() ({
  "func.func"() <{function_type = (tensor<si64>, tensor<i1>, tensor<1x2xui8>) -> (tensor<1x2xui8>, tensor<2x2xsi8>), sym_name = "main"}> ({
  ^bb0(%n: tensor<si64>, %c: tensor<i1>, %x: tensor<1x2xui8>):
    %outer = "onnx.Constant"() <{value = dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>}> : () -> tensor<2x2xsi8>
    %y = "onnx.Loop"(%n, %c, %x) <{carried = 1 : i64}> ({
    ^bb0(%i: tensor<si64>, %go: tensor<i1>, %v: tensor<1x2xui8>):
      %s = "onnx.Constant"() <{value = dense<0.3> : tensor<f32>}> : () -> tensor<f32>
      %k = "onnx.Constant"() <{value = dense<[[1, 2], [3, 4]]> : tensor<2x2xsi8>}> : () -> tensor<2x2xsi8>
      %a = "onnx.DequantizeLinear"(%v, %s) : (tensor<1x2xui8>, tensor<f32>) -> tensor<1x2xf32>
      %w = "onnx.DequantizeLinear"(%k, %s) : (tensor<2x2xsi8>, tensor<f32>) -> tensor<2x2xf32>
      %p = "onnx.MatMul"(%a, %w) : (tensor<1x2xf32>, tensor<2x2xf32>) -> tensor<1x2xf32>
      %q = "onnx.QuantizeLinear"(%p, %s) : (tensor<1x2xf32>, tensor<f32>) -> tensor<1x2xui8>
      "onnx.Yield"(%go, %q) : (tensor<i1>, tensor<1x2xui8>) -> ()
    }) : (tensor<si64>, tensor<i1>, tensor<1x2xui8>) -> tensor<1x2xui8>
    "func.return"(%y, %outer) : (tensor<1x2xui8>, tensor<2x2xsi8>) -> ()
  }) : () -> ()
}) : () -> ()
