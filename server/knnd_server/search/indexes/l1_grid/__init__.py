"""Brute force on a uniform 8-bit grid, with error bounds: the `scan` index under L1."""
