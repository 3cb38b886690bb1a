"""`tomlm bench`: a closed-loop serving benchmark, for a loaded model or any OpenAI-compatible server."""
