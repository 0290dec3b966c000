"""Terminal, HTML, notebook and CI views of the results. Nothing here opens a model."""
