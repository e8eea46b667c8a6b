"""`ucm-adapt store`: lists, explains, scrubs and prunes directories, beside running servers."""
