"""Naming species with no training, on a tiny CLIP in BioCLIP's layout."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from generated_media import COLOURS, photo, save
from helpers import rows_of, write
from safetensors.torch import save_file
from torchvision.transforms import Compose, Normalize, Resize, ToTensor

from fieldmark.model_zoo import Backbone

SHAPE = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}
PROMPTS = {
    "Indigo Bunting": "a photo of Passerina cyanea with common name Indigo Bunting.",
    "Blue Jay": "a photo of Cyanocitta cristata with common name Blue Jay.",
}


@pytest.fixture
def clip():
    torch.manual_seed(0)
    network = open_clip.CLIP(**SHAPE).eval()
    write("clip/open_clip_config.json", json.dumps({"model_cfg": SHAPE}))
    save_file(network.state_dict(), "clip/open_clip_model.safetensors")
    write("list.txt", "\n".join(PROMPTS))
    return network


def test_the_scores_are_those_of_open_clip(clip, run, fp32):
    image = photo(COLOURS["falling"])
    run("identify", save(image, "bird.png"), "--model", "clip", "--species", "list.txt", "--out", "birds.csv")
    normalise = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    pixels = Compose([ToTensor(), Resize((32, 32), antialias=True), normalise])(image)
    with torch.no_grad():
        logits, _ = clip.get_logits(pixels[None], open_clip.tokenize(list(PROMPTS.values())))
    scores = {row["common_name"]: float(row["score"]) for row in rows_of("birds.csv")}
    assert np.allclose([scores[name] for name in PROMPTS], logits.softmax(1)[0], atol=0.005)


def test_its_image_tower_is_a_backbone(clip):
    shape = {"patch_size": 16, "embed_dim": 64, "depth": 1, "num_heads": 1}
    backbone = Backbone("imageomics/bioclip-2", 3, (32, 32), options=shape)
    network = backbone.build().eval()
    network.load_state_dict(backbone.starting_weights(True, "clip"))
    pixels = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        assert torch.allclose(network(pixels) @ clip.visual.proj, clip.encode_image(pixels), atol=1e-4)


def test_it_needs_species_and_safe_weights(clip, refused):
    command = ("identify", save(photo(COLOURS["falling"]), "bird.png"), "--model", "clip", "--out", "birds.csv")
    assert "--species FILE, or --lat and --lon" in refused(*command)
    Path("clip/open_clip_model.safetensors").rename("clip/open_clip_pytorch_model.bin")
    assert "can run code" in refused(*command, "--species", "list.txt")
