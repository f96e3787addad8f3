"""The parts of benchmarks/cycles.py."""
