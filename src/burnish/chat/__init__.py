"""This package holds the conversation that an environment has with the policy, and turns messages into token ids.

A Chat (chat.py) hands each turn to its EpisodeContext (context.py), which samples the reply and records the call.
"""
