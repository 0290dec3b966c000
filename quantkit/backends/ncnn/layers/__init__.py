"""A converter to ONNX for each type of ncnn layer."""
