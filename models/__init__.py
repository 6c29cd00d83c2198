"""The code under test: plain PyTorch that imports neither stepbench nor suites."""
