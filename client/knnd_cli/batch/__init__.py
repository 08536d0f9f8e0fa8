"""Batch scoring: `scorer` answers one batch, `job` runs and resumes a whole one, `cluster` spreads
it.
"""
