"""Runs branches one after another and compares them. See docs/experiments.md."""
