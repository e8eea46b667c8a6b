"""The tests that every supported SGLang release has to pass, most of them on real servers."""
