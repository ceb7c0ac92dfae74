import sys

from bsa_jax.cli.main import main

sys.exit(main())
