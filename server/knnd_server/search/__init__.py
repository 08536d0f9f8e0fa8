"""Finding neighbours: an index proposes candidates, and one refine step makes them exact."""
