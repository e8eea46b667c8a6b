"""What requests load and save on a running server."""
