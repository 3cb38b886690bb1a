"""Text on either side of the engine: tokenizers, chat templates, streamed output and a checkpoint's defaults."""
