"""Tools for people who write specs."""
