"""Judges one commit against another; docs/gate.md has the rules."""
