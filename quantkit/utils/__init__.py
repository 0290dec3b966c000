"""What any program needs: files, scratch folders, executors, units and size limits."""
