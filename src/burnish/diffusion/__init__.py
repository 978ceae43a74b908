"""This package tunes a video diffusion model by backpropagating a reward through its decoder and last sampler steps."""
