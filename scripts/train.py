"""Run the training job, such as: python scripts/train.py optimizer=sma topology=ring"""

import sys

from shoal.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
