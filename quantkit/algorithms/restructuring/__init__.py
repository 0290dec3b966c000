"""Rewrites that buy accuracy with time on the chip, and the choice among them."""
