"""The Mooncake stage, on a real master and real storage nodes."""
