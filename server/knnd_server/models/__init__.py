"""Models as they live: immutable versions, the writes that replace them, and their answers."""
