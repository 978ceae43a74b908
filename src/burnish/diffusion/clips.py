"""This module reads and writes video clips. In memory, a clip is a tensor [3, T, H, W] with values from -1 to 1."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.core.errors import BadTask, first_line, need
from burnish.core.images import Picture
from burnish.store import durable

FRAMES_PER_SECOND = 16


def read_clip(path: str, height: int, width: int, frames: int) -> Tensor:
    """Read a clip's first frames, or a picture as one frame. Frames are turned upright, scaled and cropped to fit."""
    av, images, operations = (need(name, "diffusion", "A clip") for name in ("av", "PIL.Image", "PIL.ImageOps"))
    try:
        with Path(path).open("rb") as file:  # Given a name, FFmpeg could take it for a URL or a pattern.
            still = _is_still(file, images)
            file.seek(0)
            if still:
                pictures = [Picture(file.read()).image()]
            else:
                with av.open(file, options={"protocol_whitelist": "none"}) as container:
                    decoded = itertools.islice(container.decode(video=0) if container.streams.video else (), frames)
                    pictures = [frame.to_image().rotate(frame.rotation, expand=True) for frame in decoded]
        if not pictures:
            raise ValueError("it has no frames")
    except (OSError, ValueError, av.FFmpegError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise BadTask(f"{path} cannot be read as a clip or a picture: {cause}. Mend or replace it.") from None
    fitted = np.stack([operations.fit(picture, (width, height), images.Resampling.LANCZOS) for picture in pictures])
    return torch.from_numpy(fitted).permute(3, 0, 1, 2) / 127.5 - 1


def write_clip(clip: Tensor, path: Path) -> None:
    av = need("av", "diffusion", "A clip")
    pixels = ((clip.detach().nan_to_num() + 1) * 127.5).round().byte().permute(1, 2, 3, 0).contiguous().cpu().numpy()
    with durable.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=FRAMES_PER_SECOND, options={"crf": "14"})
            stream.height, stream.width = pixels.shape[1:3]
            for frame in pixels:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode(None))  # Flush the encoder.


def _is_still(file: Any, images: Any) -> bool:
    try:
        picture = images.open(file)
    except images.UnidentifiedImageError:
        return False
    return picture.format == "MPO" or not (picture.format == "MPEG" or getattr(picture, "is_animated", False))
