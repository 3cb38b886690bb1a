"""Reading a spec, and binding it to a config."""
