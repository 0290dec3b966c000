"""Steps that win back accuracy without changing what the chip must run."""
