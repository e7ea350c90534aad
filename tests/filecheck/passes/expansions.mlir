// RUN: qopt-opt "%s" -p lower-to-integer | filecheck "%s"

// The integer products inside fused nodes reach qint, under the node's name.
// CHECK-NOT: MatMul
// CHECK: qint.matmul({{.*}} : tensor<?x?x12xsi32> loc("attention")
// CHECK: onnx.Softmax({{.*}} loc("attention")
// CHECK: onnx.MatMul({{.*}} loc("attention")

// The input's product comes before the loop, and the state's is inside it.
// CHECK-NOT: MatMul
// CHECK: qint.matmul({{.*}} : tensor<?x?x8xsi32> loc("lstm")
// CHECK: onnx.Scan
// CHECK: onnx.DynamicQuantizeLinear
// CHECK: qint.matmul({{.*}} : tensor<?x8xsi32> loc("lstm")
// CHECK-NOT: MatMul
func.func @main(%x: !torch.vtensor<[?,?,4],ui8>) -> !torch.vtensor<[?,1,?,2],f32> attributes {torch.onnx_meta.opset_version = 21 : si64} {
  %none = torch.constant.none
  %qkv = torch.operator "onnx.Constant"() {torch.onnx.value = dense<3> : tensor<4x12xsi8>} : () -> !torch.vtensor<[4,12],si8>
  %bias = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0.5> : tensor<12xf32>} : () -> !torch.vtensor<[12],f32>
  %scale = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0.02> : tensor<1xf32>} : () -> !torch.vtensor<[1],f32>
  %zero = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0> : tensor<1xsi8>} : () -> !torch.vtensor<[1],si8>
  %w = torch.operator "onnx.Constant"() {torch.onnx.value = dense<5> : tensor<1x4x8xsi8>} : () -> !torch.vtensor<[1,4,8],si8>
  %r = torch.operator "onnx.Constant"() {torch.onnx.value = dense<-7> : tensor<1x2x8xsi8>} : () -> !torch.vtensor<[1,2,8],si8>
  %0 = torch.operator "onnx.QAttention"(%x, %qkv, %bias, %scale, %scale) {torch.onnx.num_heads = 2 : si64} : (!torch.vtensor<[?,?,4],ui8>, !torch.vtensor<[4,12],si8>, !torch.vtensor<[12],f32>, !torch.vtensor<[1],f32>, !torch.vtensor<[1],f32>) -> !torch.vtensor<[?,?,4],f32> loc("attention")
  %1 = torch.operator "onnx.DynamicQuantizeLSTM"(%0, %w, %r, %none, %none, %none, %none, %none, %scale, %zero, %scale, %zero) {torch.onnx.hidden_size = 2 : si64} : (!torch.vtensor<[?,?,4],f32>, !torch.vtensor<[1,4,8],si8>, !torch.vtensor<[1,2,8],si8>, !torch.none, !torch.none, !torch.none, !torch.none, !torch.none, !torch.vtensor<[1],f32>, !torch.vtensor<[1],si8>, !torch.vtensor<[1],f32>, !torch.vtensor<[1],si8>) -> !torch.vtensor<[?,1,?,2],f32> loc("lstm")
  return %1 : !torch.vtensor<[?,1,?,2],f32>
}
