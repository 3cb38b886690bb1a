"""Jobs over JSONL files: streamed in constant memory, and resumable after a kill."""
