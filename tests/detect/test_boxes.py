"""Geometry, augmentation, COCO files and measures."""

import json
from pathlib import Path

import numpy as np
import pytest
from generated_media import photo, save, write_coco
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldmark.common.boxes import Boxes, Decoding, boxes_from_queries
from fieldmark.data import Seed
from fieldmark.detect import datasets, find_in_tiles
from fieldmark.detect.datasets import NO_BOX, BoxDataset, with_field_effects
from fieldmark.detect.evaluation import bird_rows, coco_metrics
from fieldmark.errors import UserError
from fieldmark.formats import coco
from fieldmark.schema import BoxAugment

SEEDS = st.integers(0, 9999)


def birds(corners, scores):
    return Boxes(
        np.reshape(corners, (-1, 4)).astype(float), np.array(scores, float), np.zeros(len(scores), int), ("bird",)
    )


def examples_of(settings):
    picture = photo((0, 0, 0), None, (200, 140))
    picture.paste((255, 0, 255), (60, 30, 150, 100))
    flags = (np.zeros(1, bool), np.ones(1), (frozenset(),))
    labelled = coco.Photo("x", save(picture, "x.png"), (200, 140), np.array([[60.0, 30, 150, 100]]), ("bird",), *flags)
    return BoxDataset([labelled], {"bird": 0}, 128, settings, Seed(0, None), 1)


def test_boxes_follow_every_geometric_change():
    examples = examples_of(BoxAugment(colour_p=0, mosaic_p=0.4, blur=False, branches=False))
    counts = set()
    for epoch in range(80):
        example = examples[epoch, 0]
        is_bird, covered = example["image"][2] > 180, np.zeros((128, 128), bool)
        for x, y, width, height in example["boxes"][example["labels"] != NO_BOX] * 128:
            left, top, right, bottom = np.round([x - width / 2, y - height / 2, x + width / 2, y + height / 2]).astype(
                int
            )
            assert is_bird[top + 1 : bottom - 1, left + 1 : right - 1].all()
            covered[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        assert not (is_bird & ~covered).any()
        counts.add((example["labels"] != NO_BOX).sum())
    assert counts == {1, 4}


def test_blur_and_branches_change_no_box():
    plain, changed = (examples_of(BoxAugment(blur=on, branches=on, blur_p=1, branches_p=1)) for on in (False, True))
    for epoch in range(10):
        assert (plain[epoch, 0]["boxes"] == changed[epoch, 0]["boxes"]).all()
        assert (plain[epoch, 0]["image"] != changed[epoch, 0]["image"]).any()


@given(SEEDS, st.booleans())
def test_blur_and_branches_are_seeded_and_change_no_pixel_far_from_a_bird(seed, blur):
    rng = np.random.default_rng(seed)
    pixels, sides = rng.integers(0, 256, (150, 200, 3), np.uint8), rng.uniform(26, 120, 2)
    first = rng.choice([0, rng.random(), 1]) * ((200, 150) - sides)
    box, before = np.r_[first, first + sides], pixels.copy()
    settings = BoxAugment(blur=blur, branches=not blur, blur_p=1, branches_p=1)
    result, again = (with_field_effects(pixels, box[None], settings, np.random.default_rng(seed)) for _ in range(2))
    changed, reach = np.argwhere((result != pixels).any(axis=2))[:, ::-1], 1 + (0 if blur else sides.min() / 8)
    assert len(changed)
    assert (changed >= box[:2] - reach).all()
    assert (changed <= box[2:] + reach).all()
    assert (result == again).all()
    assert (pixels == before).all()


def test_the_published_kernel_colour_and_size_limit():
    pixels, rng = np.zeros((9, 9, 3), np.uint8), np.random.default_rng(0)
    pixels[4, 4] = 225
    assert (datasets.blurred(pixels, datasets.Blur((0, 0, 9, 9), (3, 3)))[3:6, 3:6] == 25).all()
    assert datasets.draw_branches(rng, np.array([0, 0, 25, 90]), "grey") == []
    branches = datasets.draw_branches(rng, np.array([0, 0, 200, 200]), "grey")
    drawn = datasets.with_branches(np.zeros((200, 200, 3), np.uint8), branches)
    assert drawn[drawn.any(axis=2)].mean(axis=0) == pytest.approx([87.35, 89.24, 82.97], abs=0.3)
    assert drawn[drawn.any(axis=2)].std(axis=0) == pytest.approx([2.5] * 3, abs=0.2)


@settings(max_examples=200)
@given(SEEDS, st.sampled_from([50, 120, 300, 900]), st.booleans())
def test_tiling_finds_a_bird_once_also_on_a_seam(seed, side, on_seam):
    first = np.random.default_rng(seed).uniform(0, (4608 - side, 3456 - side))
    bird = np.tile([768 - side / 2, first[1]] if on_seam else first, 2) + np.array([0, 0, side, side])

    def find(tile):
        """It is surest of a bird that is cut, and misses one under a twentieth of its view."""
        seen = np.clip(bird - np.tile(tile[:2], 2), 0, np.tile(np.subtract(tile[2:], tile[:2]), 2))
        sides = seen[2:] - seen[:2]
        return birds(seen, [0.8 if sides.min() > side - 1e-6 else 0.9])[: int(sides.min() > (tile[2] - tile[0]) / 20)]

    assert find_in_tiles(find, (4608, 3456), 768).corners == pytest.approx(bird[None])


def test_duplicates_merge_into_their_weighted_mean_within_a_category():
    corners = np.array([[0.0, 0, 10, 10], [2, 0, 12, 10], [1, 0, 11, 10], [50, 50, 60, 60]])
    merged = Boxes(
        corners, np.array([0.8, 0.4, 0.3, 0.2]), np.array([0, 0, 1, 0]), ("bird", "cat")
    ).weighted_box_fusion(0.45)
    assert merged.corners == pytest.approx(np.array([[0.4, 0, 10.4, 10], *corners[2:]]))
    assert merged.scores.tolist() == [0.8, 0.3, 0.2]
    assert not len(birds([], []).weighted_box_fusion(0.45))


def test_sets_join_by_category_name_and_bad_boxes_are_reported():
    first, second = write_coco(Path("a"), "train", 5), write_coco(Path("b"), "train", 5)
    document = json.loads(second.read_text())
    document["categories"] = [{"id": 16, "name": "cat"}, {"id": 3, "name": "Bird"}]
    one, two, three, four = document["annotations"]
    one["bbox"], two["bbox"], three["category_id"], four["iscrowd"] = [90, 0, 20, 20], [5, 5, 0, 9], 3, 1
    write(second, json.dumps(document), "utf-8-sig")
    np.save("b/lit_id.npy", [3])
    write("a/train/0.png", "broken")
    merged = coco.read_sets([first, second])
    assert [each.categories for each in merged.photos] == [("bird",)] * 4 + [(), (), (), ("bird",), ("cat",)]
    assert merged.photos[-2].flags == ({"occluded", "backlit"},)
    assert merged.photos[-1].crowd.all()
    for (_, _, problem), cause in zip(merged.problems, ("not an image", "outside", "no area"), strict=True):
        assert cause in problem
    with pytest.raises(UserError, match="not COCO JSON"):
        coco.read_sets([write("list.json", "[]")])


def test_a_flags_figures_ignore_other_birds_but_not_false_boxes():
    photos = coco.read_sets([write_coco(Path("a"), "val", 5)]).photos
    found = [birds(each.corners, [0.9] * len(each.corners))[: int(at != 4)] for at, each in enumerate(photos)]
    assert coco_metrics(photos, found, ["bird"])["recall"] == 0.75
    assert coco_metrics(photos, found, ["bird"], flag="occluded")["ap"] == pytest.approx(1)
    found[0] = birds([0, 0, 9, 9], [0.99])
    assert coco_metrics(photos, found, ["bird"], flag="occluded")["ap"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("max_iou", "expected"), [(None, [42, 20, 82, 60]), (0.45, [40, 20, 80, 60])])
def test_the_mirror_image_cancels_a_lean_to_one_side(max_iou, expected):
    def leaning(pictures):
        middle = (pictures[0, 0, 0].argmax() + 0.5) / 5
        return np.array([[[0.9]]]), np.array([[[middle + 0.01, 0.4, 0.2, 0.4]]])

    pixels = np.tile([0, 1, 0, 0, 0], (3, 5, 1))
    assert boxes_from_queries(leaning, pixels[None], [(200, 100)], ("bird",), Decoding(max_iou))[
        0
    ].corners.tolist() == [pytest.approx(expected)]


@pytest.mark.parametrize(
    "names",
    [("birds", "finch", "titmouse", "unused"), ("empty", "finch", "titmouse", "white-tailed deer")],
    ids=["roboflow", "camera trap"],
)
def test_sets_from_roboflow_and_camera_traps_have_their_birds(names):
    file = write_coco(Path("a"), "val", 5)
    document = json.loads(file.read_text())
    document["categories"] = [
        {"id": at, "name": name, "supercategory": "birds" if at else "none"} for at, name in enumerate(names)
    ]
    for category, box in zip((1, 2, 2, 3 if "empty" in names else 1), document["annotations"], strict=True):
        box["category_id"] = category
    if "empty" in names:
        document["annotations"] += [{"image_id": 100, "category_id": 0}, {"image_id": 103, "category_id": 1}]
    labelled = coco.read_sets([write(file, json.dumps(document))])
    birds = [len(bird_rows(photo, list(labelled.categories))) for photo in labelled.photos]
    assert birds == ([0, 1, 1, 0] if "empty" in names else [0, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("name", "held_out"), [("valley", False), ("testarossa", False), ("instances_val2017", True), ("validation", True)]
)
def test_a_split_is_known_by_a_whole_word(name, held_out):
    assert coco.is_held_out(Path(f"{name}.json")) is held_out
