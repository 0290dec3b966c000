"""Task metrics such as top-1 and mAP, measured against labels or against the float model."""
