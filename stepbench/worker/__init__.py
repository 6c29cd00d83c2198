"""What runs inside a worker process: the only part of the harness that imports torch."""
