"""Adapters from a framework's attention call to ours. They know nothing about kernels."""
