"""One short file a topic: each builds steps from `models` and declares them."""
