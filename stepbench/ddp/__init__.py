"""Data-parallel measurement; see docs/ddp.md.

`launch` starts torchrun, which starts a `supervisor` for each rank. A supervisor touches no card: it runs
`rank` in a worker, and so can still say what happened when that worker crashes or hangs.
"""
