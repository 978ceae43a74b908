"""This module holds all that is particular to Wan 2.1 and 2.2, both text-to-video and image-to-video."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from burnish.core.errors import BurnishError, need
from burnish.diffusion.config import VideoSettings

PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
TEXT_TOKENS = 512
Condition = dict[str, Tensor]  # the encoded first frames; each tensor has the batch as its first axis


class Wan:
    """Wan encodes, denoises and decodes as the stock diffusers pipelines do.

    Videos are [B, 3, T, H, W] and pictures [3, H, W], from -1 to 1. `transformers` names the components that denoise,
    and the last of them is trained.
    """

    def __init__(self, configs: dict[str, dict[str, Any]], video: VideoSettings) -> None:
        """Refuse a video size that the model cannot make. `configs` is by component, with the pipeline's under ""."""
        need("ftfy", "diffusion", "Wan")  # Without ftfy, Wan's pipelines read a prompt differently, or crash.
        index, vae = configs[""], configs["vae"]
        self._video, self._vae, self._boundary = video, vae, index.get("boundary_ratio")
        self._timesteps = configs["scheduler"].get("num_train_timesteps", 1000)
        self._patch = configs["transformer"]["patch_size"][1:]
        two_experts = self._boundary is not None
        self.transformers: tuple[str, ...] = ("transformer", "transformer_2") if two_experts else ("transformer",)
        self.needs_image = index["_class_name"] == "WanImageToVideoPipeline"
        self._replaces_first_frame = self.needs_image and index.get("expand_timesteps")  # as the 5B model does
        self._time, self._space = vae.get("scale_factor_temporal", 4), vae.get("scale_factor_spatial", 8)
        sizes = {"height": (self._space * self._patch[0], 0), "width": (self._space * self._patch[1], 0)}
        for name, (unit, extra) in (sizes | {"frames": (self._time, 1)}).items():
            size = getattr(video, name)
            if remainder := (size - extra) % unit:
                lower = size - remainder
                rule = f"a multiple of {unit}, plus 1" if extra else f"a multiple of {unit}"
                nearest = f"{lower} or {lower + unit}" if lower > 0 else lower + unit
                raise BurnishError(f"video.{name} is {size}, but this model needs {rule}. Set it to {nearest}.")
        tokens = (size // patch for size, patch in zip(self.latent_shape[1:], (1, *self._patch), strict=True))
        if max(tokens) > (most := configs["transformer"].get("rope_max_seq_len", 1024)):
            raise BurnishError(f"This model has {most} positions on each axis. Make the video smaller or shorter.")

    @property
    def latent_shape(self) -> tuple[int, ...]:
        video = self._video
        frames = (video.frames - 1) // self._time + 1
        return self._vae["z_dim"], frames, video.height // self._space, video.width // self._space

    def transformer_at(self, sigma: float) -> str:
        # Compare in fp32, as the stock pipeline does, because a step may lie exactly on the boundary.
        noisy = self._boundary is None or torch.tensor(sigma) * self._timesteps >= self._boundary * self._timesteps
        return "transformer" if noisy else "transformer_2"

    def text(self, pipeline: Any, prompt: str) -> Tensor:
        settings = {"do_classifier_free_guidance": False, "max_sequence_length": TEXT_TOKENS}
        return pipeline.encode_prompt(prompt, device=pipeline.text_encoder.device, **settings)[0]

    def picture(self, pipeline: Any, picture: Tensor) -> Condition:
        video, device = self._video, pipeline.vae.device
        size = self.latent_shape[0], video.height, video.width, video.frames
        unused = torch.zeros(1, *self.latent_shape)
        _, first, *mask = pipeline.prepare_latents(picture[None], 1, *size, torch.float32, device, latents=unused)
        condition = {"first": first, **({"mask": mask[0]} if mask else {})}
        if pipeline.image_encoder is not None:
            pixels = ((picture + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy()
            condition["embedding"] = pipeline.encode_image(pixels, device)
        return condition

    def velocity(
        self, transformer: Callable[..., Any], latents: Tensor, sigma: float, text: Tensor, pictures: Condition
    ) -> Tensor:
        timestep = latents.new_full((len(latents),), sigma) * self._timesteps
        if self._replaces_first_frame:
            latents = _with_first_frame(latents, pictures)
            timestep = pictures["mask"][:, 0, :, :: self._patch[0], :: self._patch[1]].flatten(1) * timestep[:, None]
        elif self.needs_image:
            latents = torch.cat([latents, pictures["first"]], dim=1)
        return transformer(latents, timestep, text, pictures.get("embedding"), return_dict=False)[0]

    def decode(self, pipeline: Any, latents: Tensor, pictures: Condition, recompute: bool) -> Tensor:
        vae = pipeline.vae
        mean, std = (latents.new_tensor(vae.config[f"latents_{name}"])[:, None, None, None] for name in ("mean", "std"))
        if self._replaces_first_frame:
            latents = _with_first_frame(latents, pictures)
        latents = (latents * std + mean).to(vae.dtype)
        return (_decode_by_frame(vae, latents) if recompute else vae.decode(latents, return_dict=False)[0]).float()


def _with_first_frame(latents: Tensor, pictures: Condition) -> Tensor:
    return (1 - pictures["mask"]) * pictures["first"] + pictures["mask"] * latents


def _decode_by_frame(vae: Any, latents: Tensor) -> Tensor:
    """Decode with a checkpoint for each frame. `vae.decode` cannot be checkpointed, as its frames share a cache."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    def decode(frame: Tensor, first: bool, *before: Any) -> tuple[Any, ...]:
        cache = list(before)
        return vae.decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=first), *cache

    pieces: list[Tensor] = []
    cache: list[Any] = [None] * sum(isinstance(module, torch.nn.Conv3d) for module in vae.decoder.modules())
    for frame in vae.post_quant_conv(latents).split(1, dim=2):
        piece, *cache = checkpoint(decode, frame, not pieces, *cache, use_reentrant=False)
        pieces.append(piece)
    return unpatchify(torch.cat(pieces, dim=2), vae.config.patch_size or 1).clamp(-1, 1)
