"""Builds a vLLM server's namespace from its configuration and its workers' handshakes."""
