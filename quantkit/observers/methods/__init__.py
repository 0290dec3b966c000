"""Ways to choose a range from a distribution; one a file."""
