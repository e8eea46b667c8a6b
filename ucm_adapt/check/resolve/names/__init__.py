"""Name resolution, which needs no type inference.

`definitions` is the symbol table of a module, class or function. `program` follows imports and base
classes across modules, with `external_bases` for classes whose source is not read. `signatures` and
`constructors` say how a function or class is called. `search` scans a whole release, and
`suggestions` uses it to guess what replaced a missing symbol.
"""
