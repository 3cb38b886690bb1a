"""Anthropic's Messages API, `/v1/messages`, as a translation of a chat."""
