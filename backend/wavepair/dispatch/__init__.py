"""Chooses the path for a call, and checks its kernel before the first use."""
