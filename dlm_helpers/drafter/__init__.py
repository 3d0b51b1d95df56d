"""A small diffusion network that drafts for a frozen published model: its shape, training, files and decoding."""
