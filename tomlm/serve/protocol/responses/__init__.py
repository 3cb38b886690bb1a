"""OpenAI's Responses API, `/v1/responses`, as a translation of a chat."""
