"""What every layer shares: the description of a call, devices, settings and counts."""
