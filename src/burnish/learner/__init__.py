"""Computing gradients and updating the weights. Read learner.py first; setup.py builds a learner from settings."""
