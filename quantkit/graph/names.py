"""What is appended to a rounded tensor's name, for the tensors that stand beside it."""

CODES, SCALE, ZERO_POINT = "__codes", "__scale", "__zero_point"
UNROUNDED, ROUNDED = "__unrounded", "__rounded"
SUFFIXES = (CODES, SCALE, ZERO_POINT, UNROUNDED, ROUNDED)
