"""Float graphs: loading, shapes, and the passes that prepare one for quantization."""
