"""This package holds an environment's conversation with the policy (start at chat.py), and turns it into token ids."""
