"""Data and output paths. Relative paths start at the working folder; input/README.md shows the layouts."""

# The folder with the tables, and with the audio unless that is set below. `--data DIR` overrides these four paths.
DATA_PATH = "input"

# Each is a folder, a list of folders, or None to look inside DATA_PATH.
AUDIO_PATH = None
EXTRA_AUDIO_PATH = None
BACKGROUND_PATH = None

# Runs go to OUTPUT_PATH/<config name> unless `--out` says otherwise.
OUTPUT_PATH = "output"

# Decoded audio. It can be deleted whenever nothing is training.
CACHE_PATH = "output/cache"
# Caches from other machines or earlier Kaggle notebook versions, which are only read: a folder, a list, or None.
ATTACHED_CACHE_PATH = None
