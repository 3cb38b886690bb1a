"""All that the compiler and the runtime share: the compiled result, the error type and the reading of users' files."""
