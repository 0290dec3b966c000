"""Algorithms that recover accuracy without changing what the chip must run."""
