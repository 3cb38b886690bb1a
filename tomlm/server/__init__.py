"""The HTTP server: `tomlm.protocol` behind FastAPI and uvicorn."""
