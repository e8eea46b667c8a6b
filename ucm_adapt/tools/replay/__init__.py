"""`ucm-adapt replay`: the hit ratio that a trace of requests would have, by capacity."""
