"""One model on several machines: read replicas, and shards on a Dask cluster."""
