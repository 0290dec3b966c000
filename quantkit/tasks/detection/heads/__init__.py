"""Decoders, which turn the outputs of a detector's head into boxes, classes and scores."""
