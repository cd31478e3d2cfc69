"""OpenAI's HTTP API over an engine. docs/server.md describes it. It needs the `serve` extra."""
