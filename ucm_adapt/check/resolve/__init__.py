"""Works out what the code means: `names` resolves names, and `types` infers values on top of that.

Both work on demand, and read only the statements that a question needs. They treat our code and the
engine's alike, and report no findings: that is the job of `rules`.
"""
