"""Mixed precision: choose tensors to promote to float or int16, on calibration samples only."""
