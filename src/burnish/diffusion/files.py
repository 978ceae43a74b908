"""This module reads a diffusers pipeline's folder, and writes a tuned copy of it one file at a time."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from burnish.core.errors import BurnishError, first_line, need
from burnish.core.protocols import Weights
from burnish.core.references import is_reference, resolve
from burnish.diffusion.config import VideoSettings
from burnish.diffusion.wan import PIPELINES, Wan
from burnish.models.settings import LoraSettings

INDEX = "model_index.json"
LORA_A, LORA_B = ".lora_A.default.weight", ".lora_B.default.weight"


@dataclass(frozen=True)
class PipelineFiles:
    """PipelineFiles holds everything that can be known about a pipeline without loading its weights."""

    name: str
    configs: dict[str, dict[str, Any]]
    family: Wan
    commit: str | None = None  # the revision of a pipeline on the hub

    @classmethod
    def open(cls, name: str, video: VideoSettings, commits: Mapping[str, str] | None = None) -> "PipelineFiles":
        """Read all but the weights. A pipeline on the hub is read at its entry in `commits`, if it has one."""
        name = str(resolve("model", name)()) if is_reference(name) else name
        with reading(name):
            on_hub, commit = not Path(name).is_dir(), (commits or {}).get(name)
            folder = Path(snapshot_download(name, revision=commit, allow_patterns=["*.json"]) if on_hub else name)
            if not (folder / INDEX).is_file():
                raise BurnishError(f"The model {name} has no {INDEX}. Name a whole pipeline in diffusers' format.")
            configs = {"": json.loads((folder / INDEX).read_bytes())}
            for part in _components(configs[""]):
                for file in (folder / part / "config.json", folder / part / "scheduler_config.json"):
                    if file.is_file():
                        configs[part] = json.loads(file.read_bytes())
            if (kind := configs[""]["_class_name"]) not in PIPELINES:
                raise BurnishError(f"The model {name} is a {kind}. Choose a {' or a '.join(PIPELINES)}.")
            files = cls(name, configs, Wan(configs, video), folder.name if on_hub else None)
            if missing := set(files.family.transformers) - configs.keys():
                raise FileNotFoundError(f"it has no {min(missing)}")
        return files

    @property
    def trained(self) -> str:
        return self.family.transformers[-1]

    def folder(self) -> Path:
        """Return the folder that holds the weights, downloading them first if the pipeline is on the hub."""
        if Path(self.name).is_dir():
            return Path(self.name)
        with reading(self.name):
            return Path(diffusers().DiffusionPipeline.download(self.name, revision=self.commit))

    def class_of(self, component: str) -> Any:
        library, name = self.configs[""][component]
        return getattr(transformers if library == "transformers" else diffusers(), name)

    def skeletons(self) -> dict[str, Any]:
        """Build each of the pipeline's networks on the meta device, where it takes no memory."""
        kinds = {name: self.class_of(name) for name in self.configs if name}
        with reading(self.name), torch.device("meta"):
            return {
                name: kind.from_config(self.configs[name])
                if hasattr(kind, "from_config")
                else kind(kind.config_class.from_dict(self.configs[name]))
                for name, kind in kinds.items()
                if issubclass(kind, torch.nn.Module)
            }

    def write(self, weights: Weights, lora: LoraSettings, destination: Path) -> None:
        """Write the whole pipeline with the given weights in it. LoRA adapters are merged into the base weights."""
        source, adapters = self.folder(), dict(weights) if lora.rank else {}
        for part in _components(self.configs[""]):
            (destination / part).mkdir(parents=True)
            for file in filter(Path.is_file, (source / part).iterdir()):
                if part != self.trained or file.suffix != ".safetensors":
                    _link_or_copy(file, destination / part / file.name)
                    continue
                tensors = load_file(file)
                for name in tensors:
                    if (layer := name.removesuffix(".weight")) + LORA_B in adapters:
                        change = adapters[layer + LORA_B] @ adapters[layer + LORA_A] * (lora.alpha / (lora.rank or 1))
                        tensors[name] = tensors[name].float() + change.cpu()
                # Read `weights` in its own order, which is the order in which the ranks gather its tensors.
                tensors |= {name: weights[name].cpu() for name in weights if name in tensors}
                save_file(tensors, destination / part / file.name, {"format": "pt"})
        shutil.copyfile(source / INDEX, destination / INDEX)

    def write_adapter(self, weights: Weights, lora: LoraSettings, destination: Path) -> None:
        """Write the LoRA adapter with alpha folded in, since a loader given no alpha takes it to be the rank."""
        scale = lora.alpha / (lora.rank or 1)
        layers = {
            name.replace(".default.", "."): (weight * scale if name.endswith(LORA_B) else weight).cpu()
            for name, weight in weights.items()
        }
        getattr(diffusers(), self.configs[""]["_class_name"]).save_lora_weights(destination, layers)


def diffusers() -> Any:
    return need("diffusers", "diffusion", "A diffusion run")


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Hide the libraries' progress bars while a model loads, and turn their errors into a BurnishError."""
    logs = [each.utils.logging for each in (diffusers(), transformers) if each.utils.logging.is_progress_bar_enabled()]
    try:
        for each in logs:
            each.disable_progress_bar()
        yield
    except BurnishError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise BurnishError(
            f"The model {name} cannot be loaded: {cause}. Check the hub name or the folder, and that it is whole."
        ) from error
    finally:
        for each in logs:
            each.enable_progress_bar()


def _components(index: dict[str, Any]) -> list[str]:
    return [name for name, value in index.items() if isinstance(value, list) and value[0] is not None]


def _link_or_copy(file: Path, copy: Path) -> None:
    """Hard-link a file of weights if the file system allows, so that it takes no space. Otherwise copy the file."""
    if file.suffix == ".safetensors":
        with contextlib.suppress(OSError):
            return os.link(file.resolve(), copy)
    shutil.copyfile(file, copy)
