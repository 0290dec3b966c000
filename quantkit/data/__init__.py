"""Convert lists, images and arrays into model feeds. This package does not depend on graphs."""
