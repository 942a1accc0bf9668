"""Train a speech recogniser: `python train.py --model ctc`. The same as `minasr train`.

Every flag is a field in minasr/config.py. docs/reading-guide.md follows a batch from here to the loss.
"""

import sys

import minasr
from minasr.cli.flags import train_config
from minasr.cli.main import command_line
from minasr.cli.train import printer

if __name__ == "__main__":
    with command_line(["train", *sys.argv[1:]]) as options:
        config, _ = train_config(options)
        with printer(config) as show:
            for report in minasr.train(config):
                show(report)
