"""The store on CUDA memory: a real GPU's with `--gpu`, and otherwise the stand-in driver's."""
