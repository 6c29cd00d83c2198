"""MicroPLLM, a small decoder-only language model, and its training step. See docs/micropllm.md."""
