"""This package turns a model's per-token scores into the loss that the learner differentiates.

Most new RL methods need only an objective: a function from one episode's `Tokens` to a gain for each token. A user
passes such a function as the setting `loss.objective`. To extend burnish itself:
- Add an objective as a function in objectives.py, list it in `_BUILT_IN` there, and add its name to `OBJECTIVES` in
  settings.py. Each parameter after `tokens` is given the field of `LossSettings` that has the same name.
- Add a trust-region mask or a regulariser to `trust_masks` or `PolicyLoss._penalty` in policy.py. Name the setting of a
  mask in `LossSettings.masks` too, and that of a regulariser in `PolicyLoss.active`.
- Add another kind of loss as a class that follows the `Loss` protocol of reduce.py, as that in supervised.py does.
  One on pairs or labelled replies need only subclass `PreferenceLoss`, in preference.py.
  Construct it in `loss_maker`, in language/workers.py, when a run's learner is set up.
"""
