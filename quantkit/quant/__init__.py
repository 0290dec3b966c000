"""Integer arithmetic: the integers that a tensor may use, and how its values map to them."""
