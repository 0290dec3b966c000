"""Views of a report, for people. Nothing here opens a model."""
