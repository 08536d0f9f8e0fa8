"""Max-heaps of (key, item) pairs in two arrays. Equal keys are ordered by item."""

from typing import Any

from knnd.values import Array
from knnd_server.search.kernels.jit import inlined, inner


@inlined
def before(key: Any, item: Any, other_key: Any, other_item: Any) -> Any:
    """The one ordering of neighbours: nearer first, then stored first."""
    return (key < other_key) | ((key == other_key) & (item < other_item))


@inlined
def push(keys: Array, items: Array, size: int, key: Any, item: Any) -> None:
    """Adds a pair to a heap that holds `size` pairs and has room for one more."""
    at = size
    while at > 0:
        parent = (at - 1) >> 1
        if not before(keys[parent], items[parent], key, item):
            break
        keys[at], items[at] = keys[parent], items[parent]
        at = parent
    keys[at], items[at] = key, item


@inlined
def replace_last(keys: Array, items: Array, size: int, key: Any, item: Any) -> None:
    """Puts a pair in place of the one that sorts last, which is the heap's root."""
    at, child = 0, 1
    while child < size:
        other = min(child + 1, size - 1)
        child += before(keys[child], items[child], keys[other], items[other])
        if not before(key, item, keys[child], items[child]):
            break
        keys[at], items[at] = keys[child], items[child]
        at, child = child, 2 * child + 1
    keys[at], items[at] = key, item


@inlined
def keep_first(keys: Array, items: Array, size: int, key: Any, item: Any) -> int:
    """Offers a pair to a heap that keeps the first len(keys) pairs. Returns its new size."""
    if size < len(keys):
        push(keys, items, size, key, item)
        return size + 1
    if before(key, item, keys[0], items[0]):
        replace_last(keys, items, size, key, item)
    return size


@inlined
def keep_sorted(keys: Array, items: Array, size: int, key: Any, item: Any) -> int:
    """As `keep_first`, for an ascending list. Quicker for few pairs that come nearly in order."""
    at = size
    while at > 0 and before(key, item, keys[at - 1], items[at - 1]):
        if at < len(keys):
            keys[at], items[at] = keys[at - 1], items[at - 1]
        at -= 1
    if at < len(keys):
        keys[at], items[at] = key, item
    return min(size + 1, len(keys))


@inner
def sort(keys: Array, items: Array, size: int) -> None:
    """Turns a heap into ascending order, in place."""
    for last in range(size - 1, 0, -1):
        key, item = keys[last], items[last]
        keys[last], items[last] = keys[0], items[0]
        replace_last(keys, items, last, key, item)
