"""Text recognition with a CTC head: its decoder, dictionary, transcripts and metrics."""
