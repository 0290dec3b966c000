"""Results as plain values. Reading or showing them needs no model and no onnxruntime."""
