"""Who holds which page of the cache. This is bookkeeping in plain Python: the arrays themselves are the runner's."""
