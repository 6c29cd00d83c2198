"""Dropping unused device code from static CUDA libraries. Nix runs this on the standard library alone."""
