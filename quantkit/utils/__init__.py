"""General utilities: files, scratch folders, executors, units and size limits."""
