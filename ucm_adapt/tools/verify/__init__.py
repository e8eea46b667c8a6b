"""`ucm-adapt verify`: proves reuse on a live server, by its OpenAI routes and `ucm:` metrics."""
