"""A proximity graph over the IVF scan's codes, for one row or a few on a large model.

A batch shares each tile of the scan among many queries. One query cannot, and waits on memory for
every list that it probes, while a walk of the graph reads about a thousand points.

`build` links each point to its neighbours, which the scan finds in batches. `kernels` has the
layout of a node, and the walk.
"""
