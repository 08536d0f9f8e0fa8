import threading
import weakref

import numpy as np

from knnd_server.search.threads import Pool


def test_a_nested_call_frees_its_arrays_while_the_helpers_are_busy():
    pool, both_busy = Pool(2), threading.Barrier(2, timeout=30)

    def total(values):
        return sum(pool.map_blocks(lambda block: values[block].sum(), len(values), most=2))

    def outer(_):
        both_busy.wait()
        values = np.arange(8)
        found, kept = total(values), weakref.ref(values)
        del values
        freed = kept() is None
        both_busy.wait()
        return found, freed

    assert pool.map_blocks(outer, 2, most=1) == [(28, True)] * 2
