"""Integer arithmetic: which integers a tensor may use, and how its values map onto them."""
