"""Turns raw features into points whose distances mean something."""
