"""The gate checks a run's report against limits. It never passes if a figure is missing."""
