"""What can be learned about a model on a GPU by compiling it, with no GPU."""
