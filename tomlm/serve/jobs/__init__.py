"""Jobs over JSONL files: streamed, and resumable after a kill."""
