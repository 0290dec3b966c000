"""What is appended to a rounded tensor's name, for the tensors that stand beside it."""

INTEGERS, SCALE, ZERO_POINT = "__codes", "__scale", "__zero_point"
BEFORE_QUANTIZE, AFTER_QUANTIZE = "__unrounded", "__rounded"
SUFFIXES = (INTEGERS, SCALE, ZERO_POINT, BEFORE_QUANTIZE, AFTER_QUANTIZE)
