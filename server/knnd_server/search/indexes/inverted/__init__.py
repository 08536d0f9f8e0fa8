"""An inverted index, with postings for each column: the `scan` index for sparse rows."""
