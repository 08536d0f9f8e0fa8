"""The IVF scan's compiled loops. Here a *block* is always a run of dimensions."""
