"""Image restoration, such as denoising and super-resolution: its pixels, references and metrics."""
