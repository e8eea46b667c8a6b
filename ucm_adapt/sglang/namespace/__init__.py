"""Builds an SGLang server's namespace, which covers all that SGLang's page hashes leave out."""
