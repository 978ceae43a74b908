"""This module loads a video pipeline, and samples from it with an autograd graph through the last steps."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from burnish.core.errors import BurnishError, need, suggestion
from burnish.core.seeds import derive_seed
from burnish.diffusion.config import BackpropSettings, DiffusionConfig
from burnish.diffusion.files import PipelineFiles, diffusers, reading
from burnish.diffusion.wan import Condition
from burnish.kernels.plan import Plan
from burnish.models.settings import LoraSettings
from burnish.parallel.fsdp import offload_policy, shard
from burnish.parallel.mesh import DistributedMesh, Mesh

CACHED_PROMPTS = 32


class VideoModel:
    """A VideoModel holds the trained weights in fp32 and all others in `dtype`. Only its transformers are sharded."""

    def __init__(self, config: DiffusionConfig, plan: Plan, mesh: Mesh) -> None:
        files, lora = PipelineFiles.open(config.model, config.video, config.commits), config.lora
        self.family, self.video, self.offload = files.family, config.video, config.cluster.offload
        self.device, self._dtype, self._recompute = plan.device, plan.dtype, config.learner.recompute
        self._text = functools.lru_cache(CACHED_PROMPTS)(self._encode)
        self.transformers: dict[str, Any] = {}
        for name in self.family.transformers:
            trained = name == files.trained
            dtype = torch.float32 if trained and not lora.rank else plan.dtype
            network = mesh.agreed(functools.partial(_load, files, name, dtype))
            if trained and lora.rank:
                adapt(network, lora)
                _initialise_adapters(network, config.seed)
            elif trained:
                network.requires_grad_(True)
            self.transformers[name] = self._place(network, mesh)
        self.trained = self.transformers[files.trained]
        self.weights = {name: weight for name, weight in self.trained.named_parameters() if weight.requires_grad}
        if self._recompute:
            self.trained.enable_gradient_checkpointing()
        # The anchor's copy is in fp32 like the trained transformer, so that the two start out equal.
        copied = config.loss.anchor > 0 and not lora.rank
        self._base_copy = self._place(_load(files, files.trained, torch.float32), mesh) if copied else None
        self.pipeline = mesh.agreed(lambda: self._load_pipeline(files))

    def sample(
        self, prompts: Sequence[str], pictures: Condition, seeds: Sequence[int], loss: BackpropSettings | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return videos [B, 3, T, H, W] and their distances [B] from the base model, with a graph if given a `loss`."""
        sigmas, text = self.video.sigmas, torch.cat([self._text(prompt) for prompt in prompts])
        steps = (loss and loss.stop_after) or self.video.steps
        sigmas[steps] = 0.0  # An early last step then gives x - sigma * v, the estimate of the clean video.
        noise = [torch.randn(self.family.latent_shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        latents = torch.stack(noise).to(self.device)
        distance = latents.new_zeros(len(seeds))
        for step, sigma in enumerate(sigmas[:steps]):
            with_grad = loss is not None and step >= steps - loss.grad_steps
            with torch.set_grad_enabled(with_grad):
                transformer = self.transformers[self.family.transformer_at(sigma)]
                velocity = self._velocity(transformer, latents, sigma, text, pictures)
                if with_grad and loss is not None and loss.anchor:
                    with torch.no_grad():
                        base = self._velocity(self._base, latents, sigma, text, pictures)
                    gap = (velocity - base).square().flatten(1).mean(1)
                    distance = distance + gap / (2 * sigma**2 * loss.grad_steps)
                latents = latents + (sigmas[step + 1] - sigma) * velocity
        with torch.set_grad_enabled(loss is not None):
            videos = self.family.decode(self.pipeline, latents, pictures, self._recompute and loss is not None)
        return videos, distance

    @torch.no_grad()
    def condition(self, pictures: Sequence[Tensor]) -> Condition:
        """Encode the first frames [3, H, W] of an image-to-video batch."""
        if not pictures:
            return {}
        encoded = [self.family.picture(self.pipeline, picture) for picture in pictures]
        return {name: torch.cat([condition[name] for condition in encoded]) for name in encoded[0]}

    def release(self) -> None:
        """Reshard the weights that a forward pass with no backward pass has left gathered."""
        for network in filter(None, [*self.transformers.values(), self._base_copy]):
            for module in network.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def _velocity(
        self, transformer: Callable[..., Any], latents: Tensor, sigma: float, text: Tensor, pictures: Condition
    ) -> Tensor:
        autocast = self._dtype != torch.float32
        with torch.autocast(self.device.type, self._dtype, autocast, cache_enabled=False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")  # A norm's weights are fp32.
            velocity = self.family.velocity(transformer, latents, sigma, text, pictures).float()
            if self.video.guidance == 1:
                return velocity
            negative = self._text(self.video.negative_prompt).expand_as(text)
            unguided = self.family.velocity(transformer, latents, sigma, negative, pictures).float()
        return unguided + self.video.guidance * (velocity - unguided)

    def _base(self, *args: Any, **keywords: Any) -> Any:
        if self._base_copy is not None:
            return self._base_copy(*args, **keywords)
        # Switching the adapters off would also clear their requires_grad, which sharding reads.
        return self.trained(*args, **keywords, attention_kwargs={"scale": 0.0})

    @torch.no_grad()
    def _encode(self, prompt: str) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.family.text(self.pipeline, prompt).to(self.device)

    def _place(self, network: Any, mesh: Mesh) -> Any:
        if not isinstance(mesh, DistributedMesh):
            return nn.Module.to(network, self.device)
        policy = offload_policy(self.offload, self.device.type)
        for block in _blocks(network).values():
            shard(block, mesh.world, policy, 1)
            block.register_forward_pre_hook(lambda *_: mesh.tick(), prepend=True)
        # Clone the outputs, because FSDP warns of an output that is a view.
        network.register_forward_hook(lambda _, __, output: tuple(each.clone() for each in output))
        shard(network, mesh.world, policy, 1)
        return network

    def _load_pipeline(self, files: PipelineFiles) -> Any:
        with reading(files.name):
            absent = dict.fromkeys(self.transformers)
            pipeline = diffusers().DiffusionPipeline.from_pretrained(files.folder(), dtype=self._dtype, **absent)
        for name, component in pipeline.components.items():
            if isinstance(component, nn.Module):
                component.requires_grad_(False).eval().to("cpu" if self.offload and "text" in name else self.device)
        return pipeline


def adapt(network: Any, lora: LoraSettings) -> None:
    """Add LoRA adapters to the layers in `lora.targets`, or by default to every linear layer of the blocks."""
    peft = need("peft", "diffusion", "lora.rank")
    linear = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    blocks = tuple(f"{name}." for name in _blocks(network))
    chosen = set() if lora.targets else {name for name in linear if name.startswith(blocks)}
    for target in lora.targets:
        if not (found := {name for name in linear if f".{name}".endswith(f".{target}")}):
            offered = sorted(name.removeprefix(blocks[0]) for name in linear if not name.startswith(blocks[1:]))
            raise BurnishError(
                f"lora.targets has {target}, but the transformer has no such linear layer."
                f"{suggestion(target, offered)} Choose from {', '.join(offered)}."
            )
        chosen |= found
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=sorted(chosen))
    with torch.random.fork_rng(devices=[]):
        network.add_adapter(settings)


def _initialise_adapters(network: Any, seed: int) -> None:
    """Initialise the adapters as peft does, but in fp32 and identically on every rank."""
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            draws = torch.rand(weight.shape, generator=torch.Generator().manual_seed(derive_seed(seed, "lora", name)))
            weight.data = (2 * draws - 1) / weight.shape[1] ** 0.5 if ".lora_A." in name else torch.zeros(weight.shape)


def _blocks(network: Any) -> dict[str, nn.Module]:
    return {name: each for name, each in network.named_modules() if type(each).__name__ in network._no_split_modules}


def _load(files: PipelineFiles, name: str, dtype: torch.dtype) -> Any:
    with reading(files.name):
        network = files.class_of(name).from_pretrained(files.folder() / name, torch_dtype=dtype, use_safetensors=True)
    return network.requires_grad_(False)
