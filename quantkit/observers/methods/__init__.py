"""Observers: methods that choose a range from a distribution. Each has its own file."""
