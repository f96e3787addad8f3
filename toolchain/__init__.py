"""Builds `kernels/` with the pinned compiler. Not shipped: `python -m toolchain` runs it."""
