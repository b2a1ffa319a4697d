"""KungFu's import names, translated to Shoal's. docs/kungfu.md lists them."""

from kungfu import resizing

resizing.set_spares_aside()
