"""Quantized against float: what was lost, and where."""
