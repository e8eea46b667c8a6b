"""The sparse methods on plain tensors. They need only torch; `--gpu` runs them on CUDA."""
