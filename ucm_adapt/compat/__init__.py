"""The matrix, the patch registry and activation. Imports no engine and no torch."""
