"""Task metrics: what a user's model is for, measured with labels or against the float model."""
