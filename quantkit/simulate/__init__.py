"""Lowering to a QDQ graph, which is both the exported model and the simulator."""
