"""The order of the steps. Only this room knows of all the others."""
