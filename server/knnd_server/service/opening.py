"""Opens the catalog that a server's options ask for: a writer or a replica, with any cluster."""

import contextlib

from knnd.errors import InvalidInput, Unavailable
from knnd.local import ServerOptions
from knnd_server.distributed.cluster import Cluster
from knnd_server.distributed.replica import Replica
from knnd_server.distributed.shards import DaskSharding
from knnd_server.models.catalog import Catalog
from knnd_server.storage import DataDirectory


def open_catalog(options: ServerOptions, stack: contextlib.ExitStack) -> Catalog:
    root, sharding = options.directory and options.directory.resolve(), None
    if root is None and (options.dask or options.read_only):
        raise InvalidInput("shards and replicas need a data directory on shared storage")
    if options.dask:
        sharding = DaskSharding(stack.enter_context(contextlib.closing(Cluster(options.dask))))
    if root and options.read_only:
        return Replica(DataDirectory.follow(root), sharding, options.max_memory)
    directory = DataDirectory.claim(root) if root else None
    if root and directory is None:
        raise Unavailable(f"another knnd process holds {root}")
    return Catalog(directory, sharding, options.max_memory)
