"""A small diffusion network that drafts tokens for a frozen causal model, its target, to verify.

`network` defines it, and `lookup` finds what it can copy. `distillation`, `loss` and `training` train it, on
`prompts` by default, and `files` stores it. `runner` and `paths` draft with it, in PyTorch or through `onnx`.
"""
