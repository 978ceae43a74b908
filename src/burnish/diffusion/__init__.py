"""Tuning a video diffusion model by backpropagating a reward through its last sampler steps and its decoder."""
