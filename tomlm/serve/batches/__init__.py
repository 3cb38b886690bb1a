"""OpenAI's files and batches, kept in the server's data folder."""
