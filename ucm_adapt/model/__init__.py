"""What both adapters need to know about a loaded model, using torch but no engine.

`fingerprint` identifies the weights, with the help of `samples`, `loading` and `hidden_weights`.
`configs` turns the model's configuration into namespace fields, and `length_scaling` refuses the
models whose KV no key could identify. `adapters` identifies a LoRA adapter.
"""
