"""The harness, the oracle and the other code that the vLLM tests share. It holds no test."""
