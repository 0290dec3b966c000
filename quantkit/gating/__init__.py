"""The gate: limits held against a run's report. It never passes for want of a figure."""
