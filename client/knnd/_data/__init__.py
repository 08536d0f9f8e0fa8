"""Conversions between what users hold and knnd's values. Not for users."""
