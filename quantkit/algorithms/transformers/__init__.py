"""Rewrites that keep the MatMuls of a transformer in 8 bits."""
