"""What the vLLM and SGLang adapters both do to choose a server's namespace.

A namespace (`ucm_adapt.keys.Namespace`) is a hash of all the facts about a server that shape its
KV, and servers share blocks only within one namespace. `fields` builds the facts that every engine
has, and `equivalence` drops those that do not shape KV. `selection` takes a server into its
namespace at the start and into a private one later. `format_1` finds the namespace in which earlier
releases stored the same KV.
"""
