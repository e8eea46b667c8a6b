"""Tests of what the benchmarks rely on. They time nothing, and run on the newest vLLM."""
