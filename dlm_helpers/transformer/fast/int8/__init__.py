"""The tuned CPU path for real models: the backbone's pass in 8-bit integers, run by ONNX Runtime."""
