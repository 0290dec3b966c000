"""The stages that the commands are made of."""
