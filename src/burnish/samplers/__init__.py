"""Samplers take a prompt's token ids, and return the sampled ids with their log-probabilities.

To add a back end, implement the `Sampler` protocol of core/protocols.py, as embedded.py does. For an engine that is
reached over HTTP, subclass `Server` of server.py instead, as vllm.py does: remote.py makes a `Sampler` of any server.
Then add its name to `kind` in settings.py, and choose it in setup.py.
"""
