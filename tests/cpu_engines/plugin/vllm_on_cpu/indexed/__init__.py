"""DeepSeek's sparse attention in plain torch, on a GPU's page layouts.

An indexer scores every earlier token by a key that it keeps in a cache of its own, and MLA then
attends to the best few. DeepSeek V3.2, GLM-5 and Mistral Large 4 all work in this way.
"""
