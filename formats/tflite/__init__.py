"""Reading `.tflite` files into `onnx` ops in QDQ form."""
