"""Writing files so that a crash cannot leave half of one. Not for users."""
