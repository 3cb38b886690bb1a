"""How a model writes reasoning and tool calls, and how to read them back."""
