"""A credit turns scored groups of episodes into target tokens, each with its advantage.

To add an advantage, write its arithmetic in estimators.py, add its name to BY_EPISODE, BY_TOKEN or BY_STEP in
settings.py, and call it from `RewardCredit._estimate` in rewards.py. To try one without changing burnish, set
advantage.estimator to a function that takes a group's rewards and returns their advantages.
"""
