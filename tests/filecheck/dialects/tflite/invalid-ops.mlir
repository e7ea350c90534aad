// RUN: qopt-opt "%s" --split-input-file --verify-diagnostics

#sum = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>
#byte = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
func.func @f(%x: tensor<1x2xsi8>, %w: tensor<2x4xsi8>) {
  // expected-error @+1 {{tflite.lstm_product: it needs a y_quant, and takes no min or max}}
  %y = tflite.lstm_product(%x, %w) {x_quant = #byte, w_quant = #byte, y_quant = #sum, min = 0.0} : tensor<1x4xsi16>
  func.return
}

// -----

#sum = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>
#byte = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#negative = #torch.quant<scale = -0.5 : f32, zero_point = 0 : si8>
func.func @f(%x: tensor<1x2xsi8>, %w: tensor<2x4xsi8>) {
  // expected-error @+1 {{tflite.lstm_product: its scales must be positive}}
  %y = tflite.lstm_product(%x, %w) {x_quant = #negative, w_quant = #byte, y_quant = #sum} : tensor<1x4xsi16>
  func.return
}

// -----

#sum = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>
#byte = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
func.func @f(%x: tensor<1x2xsi8>, %w: tensor<2x4xsi8>, %b: tensor<4xsi16>) {
  // expected-error @+1 {{tflite.lstm_product: it takes int8 factors, an int32 bias and an int16 addend}}
  %y = tflite.lstm_product(%x, %w, %b) {x_quant = #byte, w_quant = #byte, y_quant = #sum} : tensor<1x4xsi16>
  func.return
}

// -----

#sum = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>
#byte = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
#shifted = #torch.quant<scale = 0.5 : f32, zero_point = 1 : si8>
func.func @f(%x: tensor<1x2xsi8>, %w: tensor<2x4xsi8>) {
  // expected-error @+1 {{tflite.lstm_product: x must have one scale, and w no zero point}}
  %y = tflite.lstm_product(%x, %w) {x_quant = #byte, w_quant = #shifted, y_quant = #sum} : tensor<1x4xsi16>
  func.return
}

// -----

#gate = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>
#byte = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si8>
func.func @f(%x: tensor<1x2xsi8>, %w: tensor<2x4xsi8>) {
  // expected-error @+1 {{tflite.lstm_product: x_quant must be for int8, and y_quant for int16 with a scale of 2^-12}}
  %y = tflite.lstm_product(%x, %w) {x_quant = #byte, w_quant = #byte, y_quant = #gate} : tensor<1x4xsi16>
  func.return
}

// -----

#sum = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>
#half = #torch.quant<scale = 0.5 : f32, zero_point = 0 : si16>
func.func @f(%x: tensor<4xsi16>) {
  // expected-error @+1 {{tflite.lstm_mul: the cell state must be int16, with no zero point and a scale of 2^-15 to 2^-9}}
  %y = tflite.lstm_mul(%x, %x) {a_quant = #half, b_quant = #sum, y_quant = #sum} : tensor<4xsi16>
  func.return
}

// -----

#gate = #torch.quant<scale = 3.0517578e-05 : f32, zero_point = 0 : si16>
func.func @f(%x: tensor<4xsi16>) {
  // expected-error @+1 {{tflite.lstm_activation: a sigmoid's operand must have a scale of 2^-12}}
  %y = tflite.lstm_activation(%x) {function = "sigmoid", x_quant = #gate, y_quant = #gate} : tensor<4xsi16>
  func.return
}

// -----

#sum = #torch.quant<scale = 0.00024414062 : f32, zero_point = 0 : si16>
func.func @f(%x: tensor<4xsi16>) {
  // expected-error @+1 {{tflite.lstm_activation: y_quant must be for int16 with a scale of 2^-15}}
  %y = tflite.lstm_activation(%x) {x_quant = #sum, y_quant = #sum} : tensor<4xsi16>
  func.return
}

// -----

func.func @f(%boxes: tensor<1x8x4xf32>, %scores: tensor<1x8x3xf32>, %anchors: tensor<8x4xf32>) {
  // expected-error @+1 {{tflite.detection_post_process: its numbers of classes and of detections must be positive}}
  %corners, %classes, %best, %count = tflite.detection_post_process(%boxes, %scores, %anchors) {scales = dense<[10.0, 10.0, 5.0, 5.0]> : tensor<4xf32>, classes = 0, max_detections = 3, score_threshold = 0.25, iou_threshold = 0.5} : tensor<1x3x4xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1xf32>
  func.return
}

// -----

func.func @f(%boxes: tensor<1x8x4xf32>, %scores: tensor<1x8x3xf32>, %anchors: tensor<8x4xf32>) {
  // expected-error @+1 {{tflite.detection_post_process: the IoU threshold must lie in (0, 1], but is 1.5}}
  %corners, %classes, %best, %count = tflite.detection_post_process(%boxes, %scores, %anchors) {scales = dense<[10.0, 10.0, 5.0, 5.0]> : tensor<4xf32>, classes = 2, max_detections = 3, score_threshold = 0.25, iou_threshold = 1.5} : tensor<1x3x4xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1xf32>
  func.return
}

// -----

func.func @f(%boxes: tensor<1x8x4xf32>, %scores: tensor<1x8x3xf32>, %anchors: tensor<8x4xf32>) {
  // expected-error @+1 {{tflite.detection_post_process: it needs four positive scales}}
  %corners, %classes, %best, %count = tflite.detection_post_process(%boxes, %scores, %anchors) {scales = dense<[0.0, 10.0, 5.0, 5.0]> : tensor<4xf32>, classes = 2, max_detections = 3, score_threshold = 0.25, iou_threshold = 0.5} : tensor<1x3x4xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1xf32>
  func.return
}

// -----

func.func @f(%boxes: tensor<1x8x4xf32>, %scores: tensor<1x8x3xf32>, %anchors: tensor<8x4xf32>) {
  // expected-error @+1 {{tflite.detection_post_process: it gives boxes, classes and scores of 5 rows, and their number}}
  %corners, %classes, %best, %count = tflite.detection_post_process(%boxes, %scores, %anchors) {scales = dense<[10.0, 10.0, 5.0, 5.0]> : tensor<4xf32>, classes = 2, max_detections = 5, score_threshold = 0.25, iou_threshold = 0.5} : tensor<1x3x4xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1xf32>
  func.return
}

// -----

func.func @f(%boxes: tensor<1x8x4xf32>, %scores: tensor<1x8x3xf32>, %anchors: tensor<7x4xf32>) {
  // expected-error @+1 {{tflite.detection_post_process: [1, 8, 4], [1, 8, 3], [7, 4] are not one image's boxes, 2 scores and anchors}}
  %corners, %classes, %best, %count = tflite.detection_post_process(%boxes, %scores, %anchors) {scales = dense<[10.0, 10.0, 5.0, 5.0]> : tensor<4xf32>, classes = 2, max_detections = 3, score_threshold = 0.25, iou_threshold = 0.5} : tensor<1x3x4xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1xf32>
  func.return
}
