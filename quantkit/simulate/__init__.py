"""Lowering to QDQ, which is both the file that ships and the simulator."""
