from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from generated_media import COLOURS, photo, write_detector
from torch import nn
from torchvision.ops import box_convert, generalized_box_iou

from fieldmark.detect.starting_network import starting_network
from fieldmark.errors import UserError
from fieldmark.models.registry import open_detector
from fieldmark.models.vision.detector import load_detector
from fieldmark.run_detector import GIOU_WEIGHT, L1_WEIGHT, aligned_loss
from fieldmark.schema import DetectorConfig

SMALL = DetectorConfig(weights=None, backbone="test_resnet", pretrained=False, width=32, queries=10, size_px=64)
IMAGES = 255 * torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def dinov2():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 6, "image_size": 112, "patch_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("dinov2")
    return replace(SMALL, backbone="facebook/dinov2-small", pretrained=True, backbone_weights="dinov2")


def test_a_new_detector_starts_as_its_authors_start_it():
    network = starting_network(SMALL, ["bird"]).eval()
    modules = [(name, each) for name, each in network.named_modules() if ".backbone." not in name]
    norms = [each.weight for _, each in modules if isinstance(each, nn.BatchNorm2d)]
    assert len(norms) > 10
    assert all((weight == 1).all() for weight in norms)
    assert min(each.weight.std() for _, each in modules if isinstance(each, nn.Conv2d)) > 0.02
    scores, boxes = network.queries(IMAGES)
    assert 0.002 < scores.median() < 0.05
    # No box head moves its anchor yet, and those are squares of these sides.
    assert set(boxes[..., 2:].detach().double().numpy().round(3).ravel()) <= {0.05, 0.1, 0.2}


def test_new_class_heads_on_a_pretrained_detector_start_rare():
    write_detector("hub", "rt_detr")
    network = starting_network(replace(SMALL, weights="hub"), ["heron", "crane", "stork"]).eval()
    output = network(IMAGES)
    for logits in (output.intermediate_logits, output.enc_outputs_class):
        assert 0.002 < logits.sigmoid().median() < 0.05


def test_transformers_with_the_wrong_loss_are_refused(monkeypatch):
    monkeypatch.setattr("fieldmark.detect.starting_network.transformers.__version__", "5.17.0")
    with pytest.raises(UserError, match=r"transformers>=5\.18"):
        starting_network(SMALL, ["bird"])
    assert starting_network(replace(SMALL, matching="many"), ["bird"]).categories == ("bird",)


@pytest.mark.parametrize("architecture", ["rt_detr", "detr"])
def test_boxes_are_not_snapped_to_the_grid_of_bf16(architecture):
    write_detector("hub", architecture)
    network = load_detector("hub", "").eval()
    with torch.autocast("cpu", torch.bfloat16):
        output = network(IMAGES)
    assert output.logits.dtype == torch.bfloat16
    assert (output.pred_boxes != output.pred_boxes.bfloat16()).float().mean() > 0.9


def test_dinov2_keeps_its_first_blocks_and_trains_the_later_ones(dinov2):
    network = starting_network(replace(dinov2, backbone_blocks=4, frozen_stages=2), ["bird"])
    published = transformers.Dinov2Model.from_pretrained("dinov2")
    blocks = network.detector.model.backbone.model.encoder.layer
    assert [block.mlp.fc1.weight.requires_grad for block in blocks] == [False, False, True, True]
    assert torch.equal(blocks[3].mlp.fc1.weight, published.encoder.layer[3].mlp.fc1.weight)
    with pytest.raises(UserError, match="has 6 blocks"):
        starting_network(replace(dinov2, backbone_blocks=7), ["bird"])
    with pytest.raises(UserError, match="backbone_weights=FOLDER"):
        starting_network(replace(dinov2, backbone_weights="./absent"), ["bird"])


def test_a_run_on_dinov2_opens_without_it_and_exports_in_int8(dinov2, discs, run):
    small = ("backbone_weights=dinov2", "backbone_blocks=4", "size_px=64", "width=32", "queries=10", "decoder_layers=1")
    run("--config", "rtdetr_laptop", "--data", discs, "--out", "run", "--set", *small, "epochs=1", "per_epoch=16")
    Path("dinov2").rename("gone")
    run("export", "--model", "run")
    assert [node.op_type for node in onnx.load("run_export/network0.onnx").graph.node].count("MatMulInteger") == 24
    image = photo(COLOURS["booming"])
    expected, found = (open_detector(model).find(image) for model in ("run", "run_export"))
    assert found.scores[0] == pytest.approx(expected.scores[0], rel=0.1)


def test_detrs_backbone_is_taken_with_its_batch_norms_frozen():
    weights = timm.create_model("resnet50", num_classes=0).state_dict()
    weights["layer4.0.bn1.running_mean"] += 1
    stored = {f"model.backbone.conv_encoder.model.{name}": tensor for name, tensor in weights.items()}
    torch.save(stored | {"bbox_predictor.layers.0.bias": torch.zeros(4)}, "detr.pt")
    config = replace(SMALL, backbone="facebook/detr-resnet-50", pretrained=True, backbone_weights="detr.pt")
    network = starting_network(config, ["bird"])
    network(IMAGES)
    block = network.detector.model.backbone.model._backbone.layer4[0]
    assert torch.equal(block.conv1.weight, weights["layer4.0.conv1.weight"])
    assert (block.bn1.running_mean == 1).all()


def test_the_weights_of_a_resnet_choose_that_backbone(discs, run):
    torch.save(timm.create_model("resnet18").state_dict(), "resnet.pt")
    command = ("--config", "rtdetr_laptop", "--data", discs, "--set", "size_px=64", "epochs=1", "per_epoch=8")
    assert "so that is the backbone" in run(*command, "backbone_weights=resnet.pt")
    assert "RT-DETR on timm/resnet18" in run("runs")


def test_small_images_get_no_more_queries_than_places(dinov2):
    scores, _ = starting_network(replace(dinov2, queries=30), ["bird"]).eval().queries(IMAGES)
    assert scores.shape == (2, 16, 1)


def test_a_detector_is_saved_with_its_queries_for_inference():
    network = starting_network(replace(SMALL, inference_queries=25), ["bird"])
    assert network.queries(IMAGES)[0].shape == (2, 10, 1)
    network.save(Path("saved"), 64)
    assert load_detector("saved", "").queries(IMAGES)[0].shape == (2, 25, 1)


def test_the_aligned_loss_of_one_box_by_hand():
    truth = torch.tensor([[[0.5, 0.5, 0.4, 0.4]]])
    boxes = torch.tensor([[[0.6, 0.5, 0.4, 0.4], [0.1, 0.1, 0.1, 0.1]]])  # an IoU of 0.6, and none
    giou = generalized_box_iou(*(box_convert(each[0, :1], "cxcywh", "xyxy") for each in (truth, boxes))).item()
    expected = 2 * np.log(2) + 0.6 * (L1_WEIGHT * 0.1 + GIOU_WEIGHT * (1 - giou))
    assert aligned_loss(torch.zeros(1, 2, 1), boxes, torch.tensor([[0]]), truth).item() == pytest.approx(expected)
    padded = (torch.tensor([[0, -1]]), torch.cat([truth, boxes[:, 1:]], dim=1))
    assert aligned_loss(torch.zeros(1, 2, 1), boxes, *padded).item() == pytest.approx(expected)
