"""knnd against its peers. docs/performance.md gives the commands and the method."""
