"""This module holds the built-in video rewards, and finds the reward that a run's settings name."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from burnish.core.errors import BurnishError, suggestion
from burnish.core.records import Task
from burnish.core.references import FORMS, bind, is_reference, resolve
from burnish.diffusion.files import reading

# A reward maps videos [B, 3, T, H, W] from -1 to 1, and their tasks, to scores [B]. NaN means "cannot be scored".
Reward = Callable[[Tensor, list[Task]], Tensor]
Named = str | Callable[..., Any]
FRAMES_AT_ONCE = 8
FACE_PIXELS = 112
# These are the positions, as x + iy, at which ArcFace expects the eyes, the nose and the corners of the mouth.
FACE = (38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j)


class Similarity:
    """Similarity is the mean cosine between the embeddings of a video's frames and its task's reference frames."""

    def __init__(self, encoder: Named = "facebook/dinov2-small") -> None:
        self._embed = _Embedder("reward.encoder", encoder)

    def __call__(self, videos: Tensor, tasks: list[Task]) -> Tensor:
        pairs = zip(videos, (task["reference"] for task in tasks), strict=True)
        return torch.stack([self._score(video.transpose(0, 1), wanted.transpose(0, 1)) for video, wanted in pairs])

    def _score(self, frames: Tensor, references: Tensor) -> Tensor:  # Both are [T, 3, H, W].
        with torch.no_grad():
            wanted = self._embed(references).mean(0)
        return self._embed(frames).mean(0) @ wanted


class FaceIdentity(Similarity):
    """FaceIdentity is Similarity applied to the largest face of each frame that has a face.

    A video with no face scores 0, since that is the model's doing. A reference with no face cannot be scored.
    """

    def __init__(self, detector: Named, embedder: Named) -> None:
        self._detect, self._embed = resolve("reward.detector", detector), _Embedder("reward.embedder", embedder)

    def _score(self, frames: Tensor, references: Tensor) -> Tensor:
        faces, wanted = self._faces(frames), self._faces(references)
        if len(faces) and len(wanted):
            return super()._score(faces, wanted)
        return 0 * frames.sum() + (0.0 if len(wanted) else torch.nan)

    def _faces(self, frames: Tensor) -> Tensor:
        """Return aligned faces [N, 3, 112, 112]. The gradient passes through their pixels, but not their positions."""
        with torch.no_grad():
            found = _frozen_on(self._detect, frames.device)(frames.detach())
        landmarks = [torch.as_tensor(() if each is None else each, dtype=torch.float32).cpu() for each in found]
        if len(landmarks) != len(frames) or any(each.numel() and each.shape[1:] != (5, 2) for each in landmarks):
            raise BurnishError(
                f"reward.detector gave shapes {[tuple(x.shape) for x in landmarks[:3]]} for {len(frames)} frames. "
                "Make it give, for each frame, five (x, y) landmarks for each face: [faces, 5, 2]."
            )
        largest = {n: each[each.var(dim=1).sum(1).argmax()] for n, each in enumerate(landmarks) if each.numel()}
        return align(frames[list(largest)], list(largest.values())) if largest else frames[:0]


def align(frames: Tensor, landmarks: Sequence[Tensor]) -> Tensor:
    """Crop each frame by the rotation, scale and shift that best map FACE to its landmarks [5, 2], in pixels."""
    found, face = torch.view_as_complex(torch.stack(list(landmarks))), torch.tensor(FACE)
    centre, face_centre = found.mean(1, keepdim=True), face.mean()
    rotation = ((found - centre) * (face - face_centre).conj()).sum(1) / (face - face_centre).abs().square().sum()
    axis = torch.arange(FACE_PIXELS)
    points = rotation[:, None, None] * (axis + 1j * axis[:, None] - face_centre) + centre[:, None]
    grid = (2 * torch.view_as_real(points) + 1) / torch.tensor([frames.shape[3], frames.shape[2]]) - 1
    return functional.grid_sample(frames + 1, grid.to(frames), align_corners=False) - 1  # black beyond the edge


class ImageEncoder(nn.Module):
    """An ImageEncoder is a transformers vision model with its preprocessing redone in torch, to pass a gradient."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with reading(name):
            self.network = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
            self._processor = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            self._size, self._crop = self._processor["size"], self._processor.get("crop_size")

    def forward(self, frames: Tensor) -> Tensor:
        pixels, size, processor = (frames + 1) / 2, self._size, self._processor
        if isinstance(size, dict) and "height" in size:
            shape = [size["height"], size["width"]]
        else:
            edge = size["shortest_edge"] if isinstance(size, dict) else size
            shape = [int(edge * side / min(frames.shape[2:])) if self._crop else edge for side in frames.shape[2:]]
        mode = "bilinear" if processor.get("resample") == 2 else "bicubic"
        pixels = functional.interpolate(pixels, shape, mode=mode, antialias=True)
        if self._crop and processor.get("do_center_crop", True):
            crop = (self._crop["height"], self._crop["width"]) if isinstance(self._crop, dict) else (self._crop,) * 2
            for axis, length in enumerate(map(min, crop, shape)):
                pixels = pixels.narrow(2 + axis, (shape[axis] - length) // 2, length)
        if processor.get("do_normalize", True):
            mean = pixels.new_tensor(processor.get("image_mean", 0.5)).view(-1, 1, 1)
            std = pixels.new_tensor(processor.get("image_std", 0.5)).view(-1, 1, 1)
            pixels = (pixels - mean) / std
        if hasattr(self.network, "get_image_features"):
            return self.network.get_image_features(pixel_values=pixels).pooler_output
        states = self.network(pixel_values=pixels).last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


class _Embedder:
    """An _Embedder maps frames [N, 3, H, W] to unit vectors [N, D]."""

    def __init__(self, setting: str, named: Named) -> None:
        is_model = isinstance(named, str) and not is_reference(named)
        self._setting, self._function = setting, ImageEncoder(str(named)) if is_model else resolve(setting, named)

    def __call__(self, frames: Tensor) -> Tensor:
        function = _frozen_on(self._function, frames.device)
        vectors = [checkpoint(function, chunk, use_reentrant=False) for chunk in frames.split(FRAMES_AT_ONCE)]
        if not all(torch.is_tensor(each) and each.ndim == 2 for each in vectors):
            raise BurnishError(f"{self._setting} gave {vectors[0]!r:.60}. Make it give a tensor [frames, features].")
        return functional.normalize(torch.cat(vectors).float(), dim=1)


def _frozen_on(function: Any, device: torch.device) -> Any:
    return function.requires_grad_(False).eval().to(device) if isinstance(function, nn.Module) else function


BUILT_IN: dict[str, Callable[..., Reward]] = {"similarity": Similarity, "face_identity": FaceIdentity}


def find_reward(setting: Any) -> tuple[str | None, Any]:
    """Check the reward without loading it. Return a built-in's name and its maker, or None and the user's function."""
    arguments = dict(setting) if isinstance(setting, dict) else {"name": setting}
    name = arguments.pop("name")
    if not isinstance(name, str) or is_reference(name):
        return None, bind("reward", setting, "videos, tasks")
    if (make := BUILT_IN.get(name.lower().replace("-", "_"))) is None:
        raise BurnishError(
            f'reward: there is none for videos called "{name}".{suggestion(name, BUILT_IN)} '
            f"Choose from {', '.join(BUILT_IN)}, or name your own as {FORMS}."
        )
    signature = inspect.signature(make)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        offered = " and ".join(f"reward.{each}" for each in signature.parameters)
        mistake = str(error).replace("missing", "is missing")
        raise BurnishError(f"reward: {name} {mistake}. It takes {offered}.") from None
    return name, partial(make, **arguments)
