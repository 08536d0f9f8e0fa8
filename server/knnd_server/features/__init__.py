"""Preprocessing: turns arrays, tables, text and sparse matrices into points under a metric."""
