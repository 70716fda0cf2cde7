"""The kinds of model that `--model` can open. The `registry` module lists them."""
