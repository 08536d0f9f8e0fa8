"""The `knnd` command. It reaches the service only through the library."""
