"""Loaded models: their versions, writes, compaction and persistence."""
