"""The knnd server. docs/architecture.md has a picture of its layers."""
