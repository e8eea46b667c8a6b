"""The worker side: KV layouts, devices, copy paths and host memory."""
