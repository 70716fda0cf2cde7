"""Every kind of model that `--model` opens. `registry` lists them."""
