"""Several models inside the user's own program: run it, record it, and judge its answers."""
