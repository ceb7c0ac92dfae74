"""What the server of `forking` loads once, so that no forked process has to."""

import importlib

from bsa_jax.edits.lexicon import load_lexicon

for module_name in ("bsa_jax.cli.attack", "bsa_jax.cli.train", "orbax.checkpoint", "pandas"):
    importlib.import_module(module_name)
load_lexicon("en")
