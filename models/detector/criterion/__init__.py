"""The training losses, twice: `reference` is written to be read, and `tuned` computes the same."""
