"""This module makes a random Wan 2.2 that is small enough for any CPU, and a reward that the model can learn."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from burnish.core.records import Task
from burnish.diffusion.files import diffusers, reading
from burnish.kernels.device import seeded
from burnish.runtime.system import cache_folder
from burnish.store import durable

COLOURS = {"red": (0.6, -0.6, -0.6), "green": (-0.6, 0.6, -0.6), "blue": (-0.6, -0.6, 0.6)}


def pipeline(kind: str = "WanPipeline", *, vae: Any = (), transformer: Any = (), **parts: Any) -> Any:
    """Build the tiny pipeline. `vae` and `transformer` override those configs, and `parts` the pipeline's arguments."""
    library = diffusers()
    vae_sizes = {"base_dim": 8, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1} | dict(vae)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "ffn_dim": 32, "text_dim": 32}
    sizes |= {"rope_max_seq_len": 32, "in_channels": 16 if kind == "WanPipeline" else 36} | dict(transformer)
    text = transformers.UMT5Config(vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    with seeded(0):
        usual = {
            "tokenizer": transformers.ByT5Tokenizer(),
            "text_encoder": transformers.UMT5EncoderModel(text).eval(),
            "vae": library.AutoencoderKLWan(**vae_sizes),
            "scheduler": library.FlowMatchEulerDiscreteScheduler(shift=5.0),
            "transformer": library.WanTransformer3DModel(**sizes),
            "transformer_2": library.WanTransformer3DModel(**sizes),
            "boundary_ratio": 0.9,
        }
    return getattr(library, kind)(**usual | parts)


def model() -> Path:
    """Return the tiny model's folder in the cache, and write the model there on first use."""
    folder = cache_folder() / "wan-tiny-1"
    if not folder.is_dir():
        with durable.writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as temporary, reading(folder.name):
                made = pipeline()
                _pass_colours(made.vae)
                made.save_pretrained(Path(temporary, "model"))
                with contextlib.suppress(OSError):  # Another process may have written the folder first.
                    Path(temporary, "model").rename(folder)
    return folder


@torch.no_grad()
def _pass_colours(vae: Any) -> None:
    """Make the decoder mostly copy three latent channels to RGB. A random one turns any latent into the same grey."""
    for name, layer in vae.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d) and not name.startswith(("encoder", "quant")):
            layer.weight.mul_(0.1)
            layer.get_parameter("bias").zero_()
            if not name.endswith(("conv1", "conv2", "proj", "to_qkv")):  # These layers are off the residual path.
                outputs, inputs, *kernel = layer.weight.shape
                by_frame = layer.weight.view(outputs, inputs, -1, *kernel[-2:])
                middle = by_frame[:, :, -1, kernel[-2] // 2, kernel[-1] // 2]
                middle[torch.arange(outputs), torch.arange(outputs) % inputs] += 1
    vae.decoder.conv_out.bias.fill_(-0.7)


def tasks() -> list[Task]:
    return [{"prompt": f"{name} " * 60, "colour": name} for name in COLOURS]


def colour(videos: Tensor, tasks: list[Task]) -> Tensor:
    """Return 1 minus each video's mean squared distance from the colour that its task asks for."""
    wanted = videos.new_tensor([COLOURS[task["colour"]] for task in tasks])
    return 1 - (videos - wanted[:, :, None, None, None]).square().flatten(1).mean(1)
