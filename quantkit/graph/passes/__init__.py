"""Rewrites that leave a float graph's results unchanged, one in each file.

A pass takes an `Editor`, and yields the name of each node or tensor that it changed.
"""
