"""Data-parallel measurement; see docs/ddp.md.

`launch` starts a worker for each rank and knows how each is doing, from what it posts through its `link`.

For `stepbench ddp` a `supervisor` has them run `rank`. It touches no card, and so can still say what happened
when one crashes or hangs. Under the user's own `torchrun` every process supervises one rank.

`team` makes several ranks one ordinary benchmark. There rank 0 is a worker that runs already, and launches
the others as its `helpers`. Either way each rank steps a `replica`.
"""
