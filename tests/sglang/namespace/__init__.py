"""What goes into an SGLang server's namespace."""
