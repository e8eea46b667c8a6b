"""The attention of DeepSeek V4 and V4.1 in plain torch, on the pages that a GPU's kernels use."""
