"""SGLang on Mooncake."""
