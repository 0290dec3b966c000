"""One file for each command. Each reads as the list of its stages."""
