"""A proxy for Leire, reconstructed as a mixture of recursions. See docs/leire.md."""
