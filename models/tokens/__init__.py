"""Token files and the batches drawn from them. See docs/micropllm.md."""

from models.tokens.corpus import Corpus, VocabularyError, batches, generate, open_corpus

__all__ = ["Corpus", "VocabularyError", "batches", "generate", "open_corpus"]
