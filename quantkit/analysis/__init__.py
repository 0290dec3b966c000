"""Compare the quantized model with the float model: how much accuracy was lost, and where."""
