"""Dropping unused device code from static CUDA libraries. Needs the standard library alone, as Nix runs it."""
