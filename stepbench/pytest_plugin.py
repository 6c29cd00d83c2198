"""`pytest suites --benchmark-only`: each declared benchmark as a pytest-benchmark test."""
