"""On unpadded batches the control losses are TorchRL's, in value and in gradient."""

import pytest
import torch

from burnish.cluster.ray import import_ray

import_ray(private=True)  # TorchRL would import it with settings under which no private instance may start
# ruff: noqa: E402

from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator

from burnish import control
from burnish.control import Batch
from burnish.control.policies import Gaussian

STEPS = 12
pytestmark = [pytest.mark.parametrize("reduction", ["mean", "sum", "none"]), pytest.mark.filterwarnings("ignore")]


class Fixed(IndependentNormal):
    """Draws the same action every time, so that both libraries see the same one."""

    def rsample(self, sample_shape=()):
        normal = self.base_dist
        return (normal.loc + 0.7 * normal.scale).expand(*sample_shape, *normal.loc.shape)


class Case:
    def __init__(self, distribution=IndependentNormal):
        torch.manual_seed(0)
        self.body, self.critic = nn.Linear(3, 4), nn.Linear(3, 1)
        outputs = nn.Sequential(self.body, NormalParamExtractor("exp"))
        module = TensorDictModule(outputs, ["observation"], ["loc", "scale"])
        self.actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=distribution, return_log_prob=True)
        self.observation, self.action = torch.randn(STEPS, 3) / 2, torch.randn(STEPS, 2)
        earlier = self.body(self.observation).detach() + 0.2 * torch.randn(STEPS, 4)
        self.sampler, self.policy = Gaussian(earlier), Gaussian(self.body(self.observation))
        self.logp, self.value = self.policy.log_prob(self.action), self.critic(self.observation)[:, 0]
        self.batch = Batch(
            action=self.action,
            sampler_logp=self.sampler.log_prob(self.action),
            advantage=torch.randn(STEPS),
            returns=2 * torch.randn(STEPS),
        )
        columns = {
            "observation": self.observation,
            "action": self.action,
            "loc": earlier[:, :2],
            "scale": earlier[:, 2:].exp(),
            "action_log_prob": self.batch.sampler_logp,
            "advantage": self.batch.advantage[:, None],
            "value_target": self.batch.returns[:, None],
        }
        self.data = TensorDict(columns, [STEPS])
        self.networks = self.actor, ValueOperator(self.critic, ["observation"])

    def drawn(self, observation):
        outputs = self.body(observation)
        action = outputs[:, :2] + 0.7 * outputs[:, 2:].exp()
        return action, Gaussian(outputs).log_prob(action)

    def agree(self, ours, theirs, **names):
        weights = [*self.body.parameters(), *self.critic.parameters()]
        for our_name, their_name in names.items():
            pair = ours.terms[our_name], theirs[their_name]
            torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-5)
            grads = [torch.autograd.grad(x.sum(), weights, retain_graph=True, materialize_grads=True) for x in pair]
            torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


TERMS = {"policy": "loss_objective", "value": "loss_critic", "entropy": "loss_entropy"}


def options(case, reduction):
    return {"value": case.value, "entropy": case.policy.entropy(), "distance": "smooth_l1", "reduction": reduction}


@pytest.mark.parametrize("normalise", [False, True])
def test_ppo(reduction, normalise):
    case = Case()
    theirs = objectives.ClipPPOLoss(*case.networks, normalize_advantage=normalise, reduction=reduction)(case.data)
    ours = control.ppo_loss(case.batch, case.logp, normalise=normalise, **options(case, reduction))
    case.agree(ours, theirs, **TERMS)
    assert 0 < ours.metrics["clip_fraction"] < theirs["clip_fraction"]
    for name in ("kl_approx", "entropy"):
        torch.testing.assert_close(ours.metrics[name], theirs[name])


def test_ppo_kl(reduction):
    case = Case()
    module = objectives.KLPENPPOLoss(*case.networks, beta=0.7, reduction=reduction)
    ours = control.ppo_kl_loss(
        case.batch, case.logp, case.sampler.kl(case.policy), beta=0.7, **options(case, reduction)
    )
    theirs = module(case.data)
    assert control.adapted_beta(0.7, ours.metrics["kl"].item()) == pytest.approx(module.beta.item())
    module.beta.data.fill_(0.7)  # it was changed in place, under the graph
    case.agree(ours, theirs, **TERMS)


def test_a2c(reduction):
    case = Case()
    theirs = objectives.A2CLoss(*case.networks, reduction=reduction)(case.data)
    case.agree(control.a2c_loss(case.batch, case.logp, **options(case, reduction)), theirs, **TERMS)


def test_reinforce(reduction):
    case = Case()
    case.data["advantage"] = (case.batch.returns - case.value.detach())[:, None]
    theirs = objectives.ReinforceLoss(*case.networks, reduction=reduction)(case.data)
    ours = control.reinforce_loss(case.batch, case.logp, **options(case, reduction))
    case.agree(ours, theirs, policy="loss_actor", value="loss_value")


@pytest.mark.parametrize("distance", ["nll", "l1", "l2", "smooth_l1", "cross_entropy"])
def test_cloning(reduction, distance):
    case = Case()
    actor, prediction, action = case.actor, case.logp, case.action
    if distance != "nll":
        actor, prediction = TensorDictModule(case.body, ["observation"], ["action"]), case.body(case.observation)
        action = case.data["action"] = torch.arange(STEPS) % 4 if distance == "cross_entropy" else torch.randn(STEPS, 4)
    theirs = objectives.BCLoss(actor, loss_function=None if distance == "nll" else distance, reduction=reduction)
    ours = control.cloning_loss(Batch(action=action), prediction, distance=distance, reduction=reduction)
    case.agree(ours, theirs(case.data), cloning="loss_bc")


@pytest.mark.parametrize("fraction", [0.5, 1])
def test_rnd(reduction, fraction):
    case, target = Case(), nn.Linear(3, 4)
    case.data["next", "observation"] = case.observation
    module = objectives.RNDLoss(case.body, target, update_fraction=fraction, reduction=reduction)
    torch.manual_seed(1)
    theirs = module(case.data)
    torch.manual_seed(1)
    features = case.body(case.observation), target(case.observation)
    ours = control.rnd_loss(Batch(), *features, fraction=fraction, reduction=reduction)
    case.agree(ours, theirs, predictor="loss_predictor")


def test_odt(reduction):
    case = Case(Fixed)
    case.data["action_target"] = case.action
    module = objectives.OnlineDTLoss(
        case.actor, alpha_init=0.3, target_entropy=-2.0, reduction=reduction, scalar_output_mode="exclude"
    )
    module.set_keys(action_target="action_target")
    entropy = -case.drawn(case.observation)[1]
    ours = control.odt_loss(case.batch, case.logp, entropy, module.log_alpha, target_entropy=-2, reduction=reduction)
    case.agree(ours, module(case.data), likelihood="loss_log_likelihood", entropy="loss_entropy", alpha="loss_alpha")


class Q(nn.Linear):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


def test_redq(reduction):
    case, after, reward = Case(Fixed), torch.randn(STEPS, 3) / 2, torch.randn(STEPS)
    terminated, done = torch.arange(STEPS) % 4 == 0, torch.arange(STEPS) % 2 == 0
    following = {"observation": after, "reward": reward, "terminated": terminated, "done": done}
    case.data["next"] = {name: column.reshape(STEPS, -1) for name, column in following.items()}
    module = objectives.REDQLoss(
        *(case.actor, ValueOperator(Q(5, 1), ["observation", "action"])),
        **{"num_qvalue_nets": 3, "sub_sample_len": 2, "alpha_init": 0.3, "target_entropy": -2.0},
        reduction=reduction,
        scalar_output_mode="exclude",
    )
    torch.manual_seed(1)
    theirs = module(case.data)
    subset = torch.randperm(3, generator=torch.Generator().manual_seed(1))[:2]

    def q(weights, observation, action):
        weight, bias = (weights["module", name].detach() for name in ("weight", "bias"))
        return weight[:, 0] @ torch.cat([observation, action], -1).T + bias

    (action, logp), (next_action, next_logp) = case.drawn(case.observation), case.drawn(after)
    ours = control.redq_loss(
        Batch(reward=reward, terminated=terminated),
        q(module.qvalue_network_params, case.observation, case.action),
        q(module.target_qvalue_network_params, after, next_action)[subset],
        *(next_logp, module.log_alpha),
        policy_q=q(module.qvalue_network_params, case.observation, action),
        logp=logp,
        target_entropy=-2,
        distance="smooth_l1",
        reduction=reduction,
    )
    case.agree(ours, theirs, actor="loss_actor")
    torch.testing.assert_close(ours.terms["critic"], theirs["loss_qvalue"])
    if reduction == "none":  # TorchRL's second row is for the next observations
        torch.testing.assert_close(ours.terms["alpha"], theirs["loss_alpha"][0])
