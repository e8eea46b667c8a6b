"""`ucm-adapt store`: lists, explains, scrubs and prunes a store's directories.

`tree` finds the store's files, and each other module is one action. The actions are safe beside
running servers: they take no lock, and leave alone any file that is still being written.
"""
