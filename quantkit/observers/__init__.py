"""Collect mergeable statistics in one pass over the samples, and choose encodings from them."""
