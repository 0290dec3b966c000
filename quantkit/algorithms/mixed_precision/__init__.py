"""Whatever tries things and keeps the better one. It judges on calibration samples alone."""
