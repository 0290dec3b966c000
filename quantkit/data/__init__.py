"""Lists, images and arrays into feeds. Nothing here knows of graphs."""
