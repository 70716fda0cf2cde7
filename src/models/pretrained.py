"""The published models that can be given by name, with the addresses and checksums of their files."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Publisher:
    address: str
    variable: str  # the environment variable that can hold a mirror's address


@dataclass(frozen=True, kw_only=True)
class Download:
    """A published file. `checksum` is `algorithm:hex`, and `size_bytes` need only be roughly right."""

    model: str
    publisher: Publisher
    folder: str
    name: str
    size_bytes: int
    checksum: str
    licence: str = ""  # only for a file that belongs to no model in PUBLISHED


@dataclass(frozen=True, kw_only=True)
class Published:
    """A published model. The first of `files` is the network. `range_file` is fetched only if a location is given."""

    title: str
    licence: str
    classes: int
    summary: str
    citation: str
    also_cited_for: tuple[str, ...] = ()  # words in the licence terms of models that derive from it, or a range model
    files: tuple[Download, ...]
    range_file: Download | None = None


ZENODO = Publisher("https://zenodo.org", "FIELDMARK_ZENODO_URL")
HUGGING_FACE = Publisher("https://huggingface.co", "FIELDMARK_HUGGINGFACE_URL")

BIRDNET_3 = "birdnet-3"
BIRDNET_2 = "birdnet-2.4"
PERCH_2 = "perch-2"
DEFAULT_MODEL = BIRDNET_3

GEOMODEL_STEM = "BirdNET+_Geomodel_V3.0.5_Global_14K"
_of_birdnet_3 = partial(Download, model=BIRDNET_3, publisher=ZENODO, folder="records/24362980/files")
GEOMODEL = _of_birdnet_3(
    name=f"{GEOMODEL_STEM}.zip",
    size_bytes=111_000_000,
    checksum="md5:d30b7f51ad301889ab193a384c72f1a1",
)
BIRDNET_3_NETWORK = _of_birdnet_3(
    name="BirdNET+_V3.0_Global_12K_FP16.onnx",
    size_bytes=173_871_766,
    checksum="sha256:ae9c42ae50e39f4d70fb1e5a90549456f8357a183450b60afb88d3f1061f8928",
)
BIRDNET_3_LABELS = _of_birdnet_3(
    name="BirdNET+_V3.0_Global_12K_Labels.csv",
    size_bytes=8_007_144,
    checksum="sha256:88d976477fac81127ac8ac4c215c37749d0a6537944112ea606d321317cb7640",
)
SPEECH_NETWORK = Download(
    model="speech",
    publisher=HUGGING_FACE,
    folder="onnx-community/pyannote-segmentation-3.0/resolve/main/onnx",
    name="model.onnx",
    size_bytes=5_986_908,
    checksum="sha256:057ee564753071c0b09b5b611648b50ac188d50846bff5f01e9f7bbf1591ea25",
    licence="MIT",
)
BIRDNET_2_ZIP = Download(
    model=BIRDNET_2,
    publisher=ZENODO,
    folder="records/15050749/files",
    name="BirdNET_v2.4_tflite.zip",
    size_bytes=76_822_925,
    checksum="md5:c13f7fd28a5f7a3b092cd993087f93f7",  # Zenodo publishes only MD5
)
PERCH_NETWORK = Download(
    model=PERCH_2,
    publisher=HUGGING_FACE,
    folder="justinchuby/Perch-onnx/resolve/da88bf8c37c0b3068fc706fe509f633b9fbd28c1",
    name="perch_v2.onnx",
    size_bytes=409_148_616,
    checksum="sha256:bf0c8467a924cb074663970ca4a0ab1e143602121930209657d0dff5d5cefa1f",
)
PERCH_LABELS = Download(
    model=PERCH_2,
    publisher=HUGGING_FACE,
    folder="cgeorgiaw/Perch/resolve/c3c3c816976a6c1bb75140b8fbaef7397a6f708f/assets",
    name="labels.csv",
    size_bytes=312_716,
    checksum="sha256:e4d5c0397d8fb08bf90c6b13a34810af53504faad927e472fcc567793c9de057",
)

PUBLISHED = {
    BIRDNET_3: Published(
        title="BirdNET+ V3.0",
        licence="Apache-2.0",
        classes=11_725,
        summary="the default; twice v2.4's average precision, by its makers' measure",
        citation="The BirdNET team. BirdNET+ V3.0 and its Geomodel. Zenodo, record 24362980.",
        also_cited_for=("BirdNET+ Geomodel",),
        files=(BIRDNET_3_NETWORK, BIRDNET_3_LABELS),
        range_file=GEOMODEL,
    ),
    BIRDNET_2: Published(
        title="BirdNET v2.4",
        licence="CC BY-NC-SA 4.0",
        classes=6_522,
        summary="a tenth of the others' arithmetic; non-commercial",
        citation="Kahl, S., Wood, C. M., Eibl, M. and Klinck, H. (2021). BirdNET: A deep learning solution for avian "
        "diversity monitoring. Ecological Informatics 61, 101236.",
        also_cited_for=("BirdNET's weights",),
        files=(BIRDNET_2_ZIP,),
        range_file=BIRDNET_2_ZIP,
    ),
    PERCH_2: Published(
        title="Perch 2",
        licence="Apache-2.0",
        classes=14_795,
        summary="Google's; the most classes",
        citation="van Merri\N{LATIN SMALL LETTER E WITH DIAERESIS}nboer, B. and others (2025). Perch 2.0: The Bittern "
        "Lesson for Bioacoustics. arXiv:2508.04665.",
        files=(PERCH_NETWORK, PERCH_LABELS),
    ),
}
