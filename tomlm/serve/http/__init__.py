"""The HTTP server: `tomlm.serve.protocol` behind FastAPI and uvicorn."""
