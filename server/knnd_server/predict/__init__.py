"""Pure functions from neighbours to predictions."""
