"""The load test: `generator` drives a server from other processes, and `results` sums it up."""
