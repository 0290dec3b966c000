"""Channel-group splitting: channels of unlike range run apart, each group with its own scales."""
