"""One folder for each vendor toolchain, with its importer, exporter, checks and scripts."""
