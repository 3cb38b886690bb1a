"""Runs scheduled steps on the devices."""
