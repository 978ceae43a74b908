"""A pipeline's folder, and writing a tuned copy of it one file at a time."""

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
from burnish.diffusion.family import Family
from burnish.diffusion.settings import VideoSettings
from burnish.diffusion.wan import Wan
from burnish.models.settings import LoraSettings

FAMILIES: tuple[type[Family], ...] = (Wan,)
INDEX = "model_index.json"
DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"


@dataclass(frozen=True)
class PipelineFiles:
    """All that can be known of a pipeline without its weights."""

    name: str
    configs: dict[str, dict[str, Any]]
    family: Family
    commit: str | None = None  # of a pipeline on the hub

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
                    configs |= {part: json.loads(file.read_bytes())} if file.is_file() else {}
            kinds = {pipeline: family for family in FAMILIES for pipeline in family.PIPELINES}
            if (kind := configs[""]["_class_name"]) not in kinds:
                raise BurnishError(f"The model {name} is a {kind}. Choose a {' or a '.join(kinds)}.")
            files = cls(name, configs, kinds[kind](configs, video), folder.name if on_hub else None)
            if missing := set(files.family.transformers) - configs.keys():
                raise FileNotFoundError(f"it has no {min(missing)}")
        return files

    @property
    def trained(self) -> str:
        return self.family.transformers[-1]

    def folder(self) -> Path:
        """With the weights, which a hub's model fetches now."""
        if Path(self.name).is_dir():
            return Path(self.name)
        with reading(self.name):
            return Path(diffusers().DiffusionPipeline.download(self.name, revision=self.commit))

    def class_of(self, component: str) -> Any:
        library, name = self.configs[""][component]
        return getattr(transformers if library == "transformers" else diffusers(), name)

    def skeletons(self) -> dict[str, Any]:
        """Each network, with no memory behind it."""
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
        """The whole pipeline with these weights in it. Adapters are merged."""
        source, adapters = self.folder(), dict(weights) if lora.rank else {}
        for part in _components(self.configs[""]):
            (destination / part).mkdir(parents=True)
            for file in filter(Path.is_file, (source / part).iterdir()):
                if part != self.trained or file.suffix != ".safetensors":
                    _share(file, destination / part / file.name)
                    continue
                tensors = load_file(file)
                for name in tensors if lora.rank else ():
                    if (layer := name.removesuffix(".weight")) + UP in adapters:
                        change = adapters[layer + UP] @ adapters[layer + DOWN] * (lora.alpha / (lora.rank or 1))
                        tensors[name] = tensors[name].float() + change.cpu()
                # In their own order, in which ranks gather them.
                tensors |= {name: weights[name].cpu() for name in weights if name in tensors}
                save_file(tensors, destination / part / file.name, {"format": "pt"})
        shutil.copyfile(source / INDEX, destination / INDEX)

    def write_adapter(self, weights: Weights, lora: LoraSettings, destination: Path) -> None:
        """With alpha folded in, since a loader that is given none takes it to be the rank."""
        scale = lora.alpha / (lora.rank or 1)
        layers = {
            name.replace(".default.", "."): (weight * scale if name.endswith(UP) else weight).cpu()
            for name, weight in weights.items()
        }
        getattr(diffusers(), self.configs[""]["_class_name"]).save_lora_weights(destination, layers)


def diffusers() -> Any:
    return need("diffusers", "diffusion", "A diffusion run")


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Without the libraries' progress bars, and with their errors put in words."""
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


def _share(file: Path, copy: Path) -> None:
    """Weights that did not change take no space, where both folders are on one file system."""
    if file.suffix == ".safetensors":
        with contextlib.suppress(OSError):
            return os.link(file.resolve(), copy)
    shutil.copyfile(file, copy)
