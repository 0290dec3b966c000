"""One module for each command. Each module calls that command's stages in order."""
