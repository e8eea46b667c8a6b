"""`ucm-adapt verify`: proves that a live server reuses stored KV.

It uses only the server's OpenAI routes and its `ucm:` metrics, so it works with either engine.
`verification` runs the checks through `client`. `answers` compares two completions, `advice`
explains a failed request, and `report` presents the result.
"""
