"""The language models' batches, with bad data reported as bad input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import stepbench

if TYPE_CHECKING:
    from models.runtime.training import Batch

LARGEST_VOCABULARY = 1 << 21
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
LAST_MICRO_BATCH = "sequences in a step's last micro-batch, if fewer"


def sequences_a_step(options: Any) -> int:
    last = options.last_micro_batch or options.micro_batch
    if last > options.micro_batch:
        raise stepbench.BadInput(
            f"-u last_micro_batch={last}: must be at most micro_batch, {options.micro_batch}"
        )
    return (options.accum - 1) * options.micro_batch + last


def token_batches(ctx: stepbench.Context[Any]) -> tuple[Iterator[Batch], str]:
    """The batches, and a digest of the tokens.

    A rank gets its part of the batches that one process would read for all ranks. The options must have
    `tokens`, `token_type`, `vocab_size`, `context`, `micro_batch`, `accum` and `last_micro_batch`.
    """
    from models import tokens

    options = ctx.options
    sequences = sequences_a_step(options)
    first, total = 0, None
    if ctx.shares:
        first, total = sum(ctx.shares[: ctx.rank]), sum(ctx.shares)
    with _reading_tokens():
        if options.tokens is None:
            corpus = tokens.generate(options.vocab_size, options.context, ctx.seed)
        else:
            corpus = tokens.open_corpus(options.tokens, options.vocab_size, options.token_type)
        batches = tokens.batches(
            corpus, 1, sequences, options.context, seed=ctx.seed, first=first, total=total
        )

    def checked() -> Iterator[Batch]:
        # Opening only samples a large corpus, so a bad id can still turn up in a batch.
        with _reading_tokens():
            for (rows,) in batches:
                if sequences % options.micro_batch:
                    yield rows.split(options.micro_batch)
                else:  # one tensor goes to the device in one copy
                    yield rows.unflatten(0, (options.accum, options.micro_batch))

    return checked(), corpus.digest()


@contextmanager
def _reading_tokens() -> Iterator[None]:
    from models.tokens import UnknownTypeError, VocabularyError

    with stepbench.reading_input():
        try:
            yield
        except UnknownTypeError as error:
            raise ValueError(f"{error}. If they are, pass -u token_type={error.likely}") from error
        except VocabularyError as error:
            if error.token >= LARGEST_VOCABULARY:
                raise ValueError(f"{error}, and too large to be a token at all") from error
            # Matrix products are fastest on a multiple of 128.
            size = (error.token // 128 + 1) * 128
            raise ValueError(f"{error}. If these are tokens, pass -u vocab_size={size} or more") from error
