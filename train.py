"""Train a speech recogniser: `python train.py --model ctc`. The same as `minasr train`.

Every flag is a field in minasr/config.py. `train` shows the run's stages, and docs/reading-guide.md the rest.
"""

import sys

from minasr.cli.flags import train_config
from minasr.cli.main import command_line

if __name__ == "__main__":
    with command_line(["train", *sys.argv[1:]]) as options:
        # These import torch, which takes seconds, so they come after --help has had its turn.
        from minasr.cli.train import printer
        from minasr.pseudo_label.rounds import train_with_teacher
        from minasr.training.request import make_request
        from minasr.training.train import train

        config, _ = train_config(options)
        run = train_with_teacher if config.unlabelled else train
        with printer(config) as show:
            for report in run(make_request(config)):
                show(report)
