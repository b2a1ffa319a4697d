"""KungFu's import names, translated to Shoal's. docs/kungfu.md lists them."""
