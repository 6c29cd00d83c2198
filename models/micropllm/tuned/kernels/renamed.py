"""Gluon's operations that have changed their names since Triton 3.6, which the lock holds."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # since 3.7
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # since 3.8
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # since 3.8
