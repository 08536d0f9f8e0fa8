"""Finding neighbours: an index proposes candidates, and one refine step makes them exact.

The layers above import these names. Only `features` also makes points and metrics itself.
"""

from knnd_server.search.duplicates import copies_to_hide
from knnd_server.search.engine import SearchResult, search, search_among
from knnd_server.search.footprint import Footprint, index_footprint
from knnd_server.search.indexes import check_index, choose_index, index_cache_key
from knnd_server.search.indexes.base import ANY_DISTANCE, EVERY_ROW, IndexState
from knnd_server.search.kernels.alignment import aligned_copy
from knnd_server.search.kernels.jit import kernel
from knnd_server.search.points import Points, PointSet, frozen
from knnd_server.search.radius import NEIGHBOR_BYTES, Lists, by_widening, search_within
from knnd_server.search.searcher import Searcher
from knnd_server.search.sparse_points import SparsePoints
from knnd_server.search.threads import POOL, work_in_background, working_alone
from knnd_server.search.trials import recalls

__all__ = [
    "ANY_DISTANCE",
    "EVERY_ROW",
    "NEIGHBOR_BYTES",
    "POOL",
    "Footprint",
    "IndexState",
    "Lists",
    "PointSet",
    "Points",
    "SearchResult",
    "Searcher",
    "SparsePoints",
    "aligned_copy",
    "by_widening",
    "check_index",
    "choose_index",
    "copies_to_hide",
    "frozen",
    "index_cache_key",
    "index_footprint",
    "kernel",
    "recalls",
    "search",
    "search_among",
    "search_within",
    "work_in_background",
    "working_alone",
]
