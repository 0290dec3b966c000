"""How to write each ONNX operator in an older opset. `passes/lower_opset.py` applies the rules.

A rule takes the `Replacement` of a node that uses something new. It returns the values that replace
the node's outputs, or None if the node needs no change. It writes in the graph's present opset, and
other rules then apply to what it wrote.
"""
