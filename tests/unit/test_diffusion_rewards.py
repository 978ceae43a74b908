"""The built-in rewards for videos, and the clips and pictures that tasks name."""

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from burnish import BurnishError
from burnish.data.sources import read_rows
from burnish.diffusion.config import ColumnSettings, VideoSettings
from burnish.diffusion.rewards import FACE, FaceIdentity, Similarity, align
from burnish.diffusion.tasks import make_tasks, open_media, read_clip, wanted, write_clip

MARKS = torch.view_as_real(torch.tensor(FACE))


def smooth(frames, height, width, seed):
    """[3, T, H, W], in the 256 levels of a file."""
    coarse = torch.rand(3, frames, 3, 3, generator=torch.Generator().manual_seed(seed))
    return (torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear") * 255).round() / 127.5 - 1


def pictures(clip):
    return [Image.fromarray(each.numpy()) for each in ((clip + 1) * 127.5).round().byte().permute(1, 2, 3, 0)]


def all_pairs(ours, theirs):
    return cosine_similarity(ours[:, None], theirs[None], dim=2).mean()


@pytest.mark.parametrize("clip_model", [False, True])
def test_similarity_is_that_under_the_stock_processor_and_has_a_gradient(tmp_path, clip_model):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    network = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.5)).eval()
    if clip_model:
        text = {"hidden_size": 8, "num_hidden_layers": 0, "vocab_size": 4, "num_attention_heads": 1}
        network = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=sizes)).eval()
    features = network.get_image_features if clip_model else network
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
    for part in (network, processor):
        part.save_pretrained(tmp_path)
    videos = torch.stack([smooth(9, 32, 48, seed) for seed in (0, 1)]).requires_grad_()
    references = [smooth(2, 32, 48, 2), smooth(1, 32, 48, 3)]
    rewards = Similarity(str(tmp_path))(videos, [{"reference": each} for each in references])

    def embed(clip):
        return features(**processor(pictures(clip.detach()), return_tensors="pt")).pooler_output

    expected = [all_pairs(embed(video), embed(own)) for video, own in zip(videos, references, strict=True)]
    assert_close(rewards, torch.stack(expected), atol=3e-3, rtol=0)
    assert abs(rewards[0] - rewards[1]) > 0.03
    (slope,) = torch.autograd.grad(rewards[1], videos)
    assert not slope[0].any() and slope[1].flatten(2).any(2).all()


def test_a_turned_and_scaled_face_is_aligned():
    face = smooth(1, 112, 112, 0)[:, 0]
    frame = torch.full((3, 260, 300), -1.0)
    frame[:, 20:244, 50:274] = face.repeat_interleave(2, 1).repeat_interleave(2, 2).rot90(1, (1, 2))
    doubled = 2 * MARKS + 0.5
    marks = torch.stack([doubled[:, 1] + 50, 223 - doubled[:, 0] + 20], dim=1)
    assert_close(align(frame[None], [marks])[0], face, atol=1e-3, rtol=0)


def test_face_identity_compares_the_largest_faces_and_no_face_ends_no_run():
    def detect(frames):
        """A frame has faces unless it is black. The small one comes first."""
        return [torch.stack([MARKS / 4 + 60, MARKS]) if frame.max() > -1 else [] for frame in frames]

    torch.manual_seed(0)
    embed = torch.nn.Sequential(torch.nn.AvgPool2d(28), torch.nn.Flatten(), torch.nn.Linear(48, 6))
    video, reference, black = smooth(3, 112, 112, 0), smooth(3, 112, 112, 1), torch.full((3, 3, 112, 112), -1.0)
    video[:, 1] = reference[:, 2] = -1
    videos = torch.stack([video, black, video]).requires_grad_()
    rewards = FaceIdentity(detect, embed)(videos, [{"reference": each} for each in (reference, reference, black)])
    expected = all_pairs(embed(video[:, [0, 2]].transpose(0, 1)), embed(reference[:, :2].transpose(0, 1)))
    assert_close(rewards.detach(), torch.tensor([expected, 0, torch.nan]), equal_nan=True, atol=1e-4, rtol=0)
    rewards[:2].sum().backward()
    assert videos.grad.abs().sum((1, 3, 4)).bool().tolist() == [[True, False, True], [False] * 3, [False] * 3]
    assert embed[2].weight.grad is None
    with pytest.raises(BurnishError, match=r"five \(x, y\) landmarks"):
        FaceIdentity(lambda frames: torch.ones(len(frames), 1, 4), embed)(videos, [{"reference": reference}] * 3)


def test_a_table_gives_the_first_frame_to_the_model_and_the_others_to_the_reward(tmp_path):
    clip = smooth(1, 32, 32, 0) / 2 + torch.linspace(-0.5, 0.5, 6)[:, None, None]
    write_clip(clip, tmp_path / "media" / "a.mp4")
    pictures(-clip)[0].save(tmp_path / "media" / "b.png")
    (tmp_path / "clips.csv").write_text("File,Prompt,image\nmedia/a.mp4,one,\nmedia\\a.mp4,two,media/b.png\n")
    columns, video = ColumnSettings(columns={"video": "file"}), VideoSettings(height=32, width=32, frames=5)
    rows = read_rows(str(tmp_path / "clips.csv"), "tasks", ["train"], wanted(columns))
    alone, both = make_tasks(rows, columns, "the model", in_memory=True)
    for row, needs_image, first, reference in [
        (alone, True, clip[:, 0], clip[:, 1:5]),
        (both, True, -clip[:, 0], clip[:, :5]),
        (both, False, None, clip[:, :5]),
    ]:
        assert_close(open_media(row, video, needs_image), (first, reference), atol=0.15, rtol=0)
    (tmp_path / "media" / "a.mp4").write_bytes(b"")
    with pytest.raises(BurnishError, match=r"clips.csv, line 2: .*a.mp4 cannot be read"):
        open_media(alone, video, True)


def test_clips_and_pictures_are_read_upright_and_cropped_not_squeezed(tmp_path):
    clip = smooth(1, 32, 64, 0)
    exif = Image.Exif()
    exif[0x0112] = 8  # to be shown turned anticlockwise
    pictures(clip)[0].save(tmp_path / "turned.png", exif=exif)
    with av.open(tmp_path / "turned.mp4", "w") as container:
        stream = container.add_stream("libx264", width=64, height=32, options={"crf": "5"})
        stream.set_display_rotation(90)
        container.mux([*stream.encode(av.VideoFrame.from_image(pictures(clip)[0])), *stream.encode()])
    for name in ("turned.png", "turned.mp4"):
        assert_close(read_clip(str(tmp_path / name), 32, 32, 5), clip.rot90(1, (2, 3))[:, :, 16:48], atol=0.15, rtol=0)
    Image.fromarray(np.full((4, 4), 2**14, np.uint16)).save(tmp_path / "deep.png")
    assert read_clip(str(tmp_path / "deep.png"), 4, 4, 1).mean() == pytest.approx(-0.5, abs=0.01)
