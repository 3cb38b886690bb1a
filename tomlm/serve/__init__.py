"""Requests from outside the process: over HTTP, or in batch files."""
