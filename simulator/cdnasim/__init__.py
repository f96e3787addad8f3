"""Runs and checks CDNA code objects on the CPU."""
