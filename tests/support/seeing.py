"""A small GLM-5.3-Flash with a vision tower, an image processor and a tokenizer that has the image tokens.

As a program, it writes that model's files in tests/data/gguf again, with llama.cpp's converter.
"""

import functools
import io
import lzma
import tempfile
from pathlib import Path

import dialects
import llama_cpp_tools
import numpy as np
import PIL.Image
import tiny
import torch
import transformers

TOWER = dict(
    depth=2, hidden_size=32, num_heads=2, intermediate_size=64, projection_intermediate_size=96, patch_size=2,
    swiglu_limit=1.5, rms_norm_eps=1e-3,
)  # fmt: skip
PROCESSOR = dict(
    patch_size=2, min_image_tokens=4, max_image_tokens=400, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]
)
TOKENS = dict(
    image_start="<|begin_of_image|>", image="<|image|>", image_end="<|end_of_image|>",
    video_start="<|begin_of_video|>", video="<|video|>", video_end="<|end_of_video|>",
)  # fmt: skip
START, PLACEHOLDER, END, VIDEO_START, VIDEO, _ = range(270, 276)
GGUF_OPTIONS = {
    "seeing-F32": [],
    "mmproj-seeing-F32": ["--mmproj"],
    "mmproj-seeing-Q8_0": ["--mmproj", "--outtype", "q8_0"],
}


def write_checkpoint(folder):
    llama_cpp_tools.small_checkpoint("glm5_next", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*TOKENS.values(), "<|system|>"], special_tokens=True)
    tokenizer.add_tokens(dialects.DIALECTS["glm"][2].split())
    tokenizer.chat_template = dialects.GLM
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()}
    assert list(ids.values()) == list(range(START, START + 6))
    vision = transformers.Glm5NextVisionConfig(**TOWER, out_hidden_size=llama_cpp_tools.SIZES["hidden_size"])
    tiny.edit_config(folder, vision_config=vision.to_dict(), **ids)
    tower = transformers.AutoModel.from_config(vision).state_dict()
    tensors = {name: tensor for name, tensor in tiny.read(folder).items() if ".visual." not in name}
    for name, like in tower.items():
        drawn = tiny.draw(name, like.flatten(1).shape if like.ndim > 2 else like.shape, 0, False)
        tensors[f"model.visual.{name}"] = drawn.float().view(like.shape)
    processor().save_pretrained(folder)
    return tiny.store(folder, tensors)


def checkpoint(tmp_path_factory):
    """A folder that tests share, and so must not change."""
    folder = tmp_path_factory.getbasetemp() / "seeing"
    return folder if folder.exists() else write_checkpoint(folder)


@functools.cache
def processor():
    return transformers.Glm5NextImageProcessorPil(**PROCESSOR)


def stored_gguf(name, folder):
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((llama_cpp_tools.STORED / f"{name}.gguf.xz").read_bytes()))
    return path


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def inputs(*rows):
    """As transformers' processor gives them, with padding on the left. A row is a list of token ids and pictures."""
    pictures = [part for row in rows for part in row if not isinstance(part, int)]
    pixels = dict(processor()(pictures, return_tensors="pt")) if pictures else {}
    counts = iter((pixels["image_grid_thw"].prod(1) // 4).tolist() if pictures else ())

    def tokens(part):
        return [part] if isinstance(part, int) else [START, *[PLACEHOLDER] * next(counts), END]

    own = [torch.tensor([token for part in row for token in tokens(part)]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_side="left")
    return dict(input_ids=ids, attention_mask=(ids > 0).long(), mm_token_type_ids=(ids == PLACEHOLDER).long()) | pixels


def two_images():
    return inputs([9, 10, picture(22, 13), 11, 12, 13, picture(9, 26, 1), 14, 15])


def count_tower_runs(model, monkeypatch):
    """A list that gains the grid of each image that the tower starts on."""
    runs, stages = [], model.vision.tower.stages
    monkeypatch.setattr(model.vision.tower, "stages", lambda patches, grid: runs.append(grid) or stages(patches, grid))
    return runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        source = write_checkpoint(Path(scratch, "seeing"))
        for name, options in GGUF_OPTIONS.items():
            data = llama_cpp_tools.convert(source, Path(scratch, f"{name}.gguf"), *options).read_bytes()
            (llama_cpp_tools.STORED / f"{name}.gguf.xz").write_bytes(lzma.compress(data))
