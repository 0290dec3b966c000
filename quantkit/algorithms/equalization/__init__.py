"""Cross-layer equalization (Nagel et al. 2019), with factors chosen by Fisher sensitivity."""
