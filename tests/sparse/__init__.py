"""Tests of the sparse methods on plain tensors. They need only torch; `--gpu` uses CUDA."""
