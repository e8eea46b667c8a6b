"""The suite of an SGLang release, on real servers."""
