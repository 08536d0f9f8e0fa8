"""The front ends, and what they share: tokens, admission, metrics and the running server."""
